"""How another program's files differ from llama.cpp's, as data."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ggplug.formats.gguf_reader import GgufFile
from ggplug.formats.metadata import Metadata
from ggplug.graph import Weight

_LAYER = re.compile(r"blk\.[0-9]+\.|")
_PRE = "tokenizer.ggml.pre"


@dataclass(frozen=True, kw_only=True)
class Spelling:
    """Keys lack the architecture's prefix, and tensors `blk.N.`. A file's own value always wins."""

    architecture: str | None = None
    """That program's name for it, if it has one of its own."""
    means: str | None = None
    """The architecture that such a file really has, if it is another."""
    signs: Collection[str] = ()
    """Keys or tensors, of which such a file has at least one. With none, every file is such."""
    lacks: Collection[str] = ()
    """Keys whose absence is a sign too."""
    keys: Mapping[str, str | None] = field(default_factory=dict)
    """Its key -> ours, or None for one to ignore."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """Its name of a module or a tensor -> ours."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values of keys that it leaves out."""
    pre_tokenizer: str | None = None
    """For a file that names none."""
    mend: Callable[[dict[str, Any], dict[str, Weight]], None] | None = None
    """Changes the keys and the weights in place, last, where a table cannot say how."""

    def applied(self, file: GgufFile, architecture: str) -> GgufFile:
        """The file as llama.cpp's converter would have written it, if it has this spelling."""
        prefix = file.metadata.text("general.architecture") + "."
        rest = {key: value for key, value in file.metadata.items() if not key.startswith(prefix)}
        keys = {key[len(prefix) :]: file.metadata[key] for key in file.metadata.keys() - rest}
        shown = any(sign in keys or sign in rest or sign in file.weights for sign in self.signs)
        if (self.signs or self.lacks) and not shown and all(key in keys for key in self.lacks):
            return file

        for theirs, ours in self.keys.items():
            if (value := keys.pop(theirs, None)) is not None and ours:
                keys.setdefault(ours, value)
        keys, weights = {**self.defaults, **keys}, self._renamed(file.weights)
        if self.mend:
            self.mend(keys, weights)
        if self.pre_tokenizer and file.metadata.text(_PRE, "") in ("", "default"):
            rest[_PRE] = self.pre_tokenizer
        name = rest["general.architecture"] = self.means or architecture
        metadata = Metadata(rest | {f"{name}.{key}": value for key, value in keys.items()})
        return replace(file, metadata=metadata, weights=weights)

    def _renamed(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        renamed = {}
        for name, weight in weights.items():
            own = _LAYER.sub("", name, count=1)
            module, _, kind = own.rpartition(".")
            if own in self.tensors:
                ours = self.tensors[own]
            else:
                ours = f"{self.tensors[module]}.{kind}" if module in self.tensors else own
            ours = name.removesuffix(own) + ours
            # `ssm_dt` may stand for `ssm_dt.bias`, which is then no tensor of the module `ssm_dt`.
            if ours in weights or own in self.tensors.values():
                ours = name
            renamed[ours] = weight if ours == name else replace(weight, name=ours)
        return renamed
