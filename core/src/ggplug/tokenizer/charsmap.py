"""SentencePiece's table of character replacements, checked, since the library trusts it.

It is a 32-bit size, a double-array trie of that many bytes, and the replacements, each ended by a
zero byte. A unit of the trie is 32 bits:

| Bits | In a node | In a value |
|---|---|---|
| 0-7 | The byte that leads here | 0-30: where the replacement starts |
| 8 | Whether a match ends here; its value is the unit at the node's base | |
| 9 | Whether the offset counts in 256s | |
| 10-30 | The offset. A child is at index ^ offset ^ byte | |
| 31 | Clear | Set |
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggplug.errors import ModelError
from ggplug.tokenizer.vocabulary import damaged

# NFKC's longest has 33. Without a limit, a short text could grow to fill the memory.
_LONGEST_REPLACEMENT = 64


def checked_charsmap(array: NDArray[Any]) -> bytes:
    data = array.tobytes()
    size = int.from_bytes(data[:4], "little")
    if array.itemsize != 1 or size % 4 or not 0 < size <= len(data) - 4:
        raise _damaged("has no room for its trie")
    units = np.frombuffer(data, "<u4", size // 4, offset=4).astype(np.int64)
    replacements = data[4 + size :]
    try:
        replacements.decode()
    except UnicodeDecodeError:
        raise _damaged("has replacements that are not UTF-8") from None
    if max(map(len, replacements.split(b"\0"))) > _LONGEST_REPLACEMENT:
        raise _damaged(f"has a replacement of more than {_LONGEST_REPLACEMENT} bytes")

    is_node = units >> 31 == 0
    is_node[0] = True
    bases = np.arange(units.size) ^ ((units >> 10) << ((units & 0x200) >> 6))
    if ((bases[is_node] | 0xFF) >= units.size).any():
        raise _damaged("points outside its trie")
    starts = units[bases[is_node & (units & 0x100 != 0)]] & 0x7FFF_FFFF
    text = np.frombuffer(replacements, np.uint8)
    if (starts >= text.size).any() or (text[starts] & 0xC0 == 0x80).any():
        raise _damaged("points outside its replacements")
    return data


def _damaged(cause: str) -> ModelError:
    return damaged(f"tokenizer.ggml.precompiled_charsmap {cause}")
