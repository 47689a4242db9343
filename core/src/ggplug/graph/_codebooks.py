"""The tables that the indices of the IQ1, IQ2 and IQ3 types point into."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from ggplug.errors import InputError
from ggplug.graph._dtypes import DType

CODEBOOK_TYPES = (
    *(DType.IQ1_S, DType.IQ1_M, DType.IQ2_XXS, DType.IQ2_XS, DType.IQ2_S),
    *(DType.IQ3_XXS, DType.IQ3_S),
)


@cache
def codebook(dtype: DType) -> NDArray[np.int8]:
    """A row for each index, of eight values, or of four in IQ3. docs/blocks.md has their use."""
    if dtype not in CODEBOOK_TYPES:
        raise InputError(f"{dtype.name} has no codebook; only the IQ1, IQ2 and IQ3 types do")
    import gguf

    stored = getattr(gguf.quants, dtype.name)
    stored.init_grid()
    entries: NDArray[np.int8] = stored.grid.reshape(stored.grid_shape).astype(np.int8)
    entries.flags.writeable = False
    return entries
