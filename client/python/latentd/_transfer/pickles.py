"""Reads what `torch.save` and `pickle` wrote, without running code from it. Tensors come back as
NumPy arrays.

PyTorch's restricted loader reads the ZIP files of `torch.save`. It reads neither a plain pickle nor
the older format that a plain-pickled tensor has inside it, so unpickling.py does.
"""

import io
import pickle
import re
import sys
from pathlib import Path
from typing import Any

from latentd._errors import UsageError
from latentd._transfer import unpickling
from latentd._transfer.source import need
from latentd._transfer.tensors import dtype_named

_ZIP = b"PK\3\4"


def _load_zip(file: Path | io.BytesIO) -> Any:
    torch = need("torch")
    if torch.__version__ < "2.6":
        raise UsageError(
            f"a file can run code in spite of the restricted loader of PyTorch "
            f"{torch.__version__}; importing what torch.save wrote needs 2.6 or later"
        )
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=isinstance(file, Path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError) as error:
        # PyTorch's own message is a page on how to turn the restriction off.
        if asked := re.search(r"GLOBAL (\S+)", str(error)):
            raise unpickling.refusal(asked[1]) from None
        cause = str(error).rpartition("WeightsUnpickler error:")[2].strip()
        cause = re.split(r"\. |\n", cause)[0] or "it ends early"
        raise ValueError(f"it is truncated, or is not from torch.save: {cause}") from None


def read_torch(path: Path) -> Any:
    with open(path, "rb") as file:
        zipped = file.read(4) == _ZIP
    return _as_arrays(_load_zip(path) if zipped else unpickling.load_old_torch(path.read_bytes()))


def parse_torch(data: memoryview) -> Any:
    zipped = data[:4] == _ZIP
    return _as_arrays(_load_zip(io.BytesIO(data)) if zipped else unpickling.load_old_torch(data))


def parse_pickle(data: memoryview) -> Any:
    return _as_arrays(unpickling.load(io.BytesIO(data)))


def _as_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_arrays(item) for name, item in dict.items(value)}
    if isinstance(value, list | tuple):
        return [_as_arrays(item) for item in value]
    if isinstance(value, unpickling.Pending):
        return value.array()
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    dtype = dtype_named(str(value.dtype).removeprefix("torch."), "a tensor")
    bits = getattr(torch, f"int{8 * dtype.itemsize}")
    return torch.Tensor.detach(value).resolve_neg().view(bits).numpy().view(dtype)
