"""Cache activations and latents once, and stream the same batches to any number of ranks."""

from latentd._batch import Batch, Pack, SampleBatch
from latentd._cache import Cache, connect
from latentd._dataset import Dataset
from latentd._errors import (
    AccessError,
    BudgetError,
    BusyError,
    ConflictError,
    DamagedError,
    DataWarning,
    EncodeError,
    EndlessError,
    Error,
    InvalidError,
    NotFoundError,
    ProtocolError,
    QuotaError,
    StorageError,
    TimedOutError,
    UnavailableError,
    UsageError,
)
from latentd._ffi._library import lib as _lib
from latentd._fill._fill import stamp_files
from latentd._loader._loader import Loader
from latentd._mesh import Mesh
from latentd._mixture import Mixture, mix
from latentd._recipes._posterior import sample_posterior
from latentd._recipes._wan import wan_flops
from latentd._statistics import Statistics
from latentd._writer import Writer

__version__: str = _lib.latentd_version().decode()

__all__ = [
    "AccessError",
    "Batch",
    "BudgetError",
    "BusyError",
    "Cache",
    "ConflictError",
    "DamagedError",
    "DataWarning",
    "Dataset",
    "EncodeError",
    "EndlessError",
    "Error",
    "InvalidError",
    "Loader",
    "Mesh",
    "Mixture",
    "NotFoundError",
    "Pack",
    "ProtocolError",
    "QuotaError",
    "SampleBatch",
    "Statistics",
    "StorageError",
    "TimedOutError",
    "UnavailableError",
    "UsageError",
    "Writer",
    "connect",
    "mix",
    "sample_posterior",
    "stamp_files",
    "wan_flops",
]
