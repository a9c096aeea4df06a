"""Element types, by the names that the library, NumPy and PyTorch share."""

from functools import cache
from typing import Any

import numpy as np

from latentd._errors import InvalidError
from latentd._ffi._library import lib

NAMES: dict[int, str] = {
    code: lib.latentd_dtype_name(code).decode()
    for code in range(64)
    if lib.latentd_dtype_size(code)
}
CODES = {name: code for code, name in NAMES.items()}
_SHORT = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "half": "float16",
}


def code_of(dtype: Any, owner: str) -> int:
    """The library's number for a PyTorch dtype, a NumPy dtype or type, or a name."""
    if isinstance(dtype, type):
        dtype = np.dtype(dtype)
    name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    if (code := CODES.get(_SHORT.get(name, name))) is None:
        raise InvalidError(f"{owner} is {name!r}, and latentd knows only {', '.join(CODES)}")
    return code


@cache
def numpy_dtype(code: int) -> np.dtype[Any]:
    if NAMES[code] in np.sctypeDict:
        return np.dtype(NAMES[code])
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, NAMES[code]))
    return dtype
