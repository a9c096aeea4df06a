"""The exceptions. Each derives from `Error` and from the built-in that fits."""

import os
import sys
import warnings


class Error(Exception):
    """The base of every error that latentd raises."""

    def __str__(self) -> str:
        # KeyError would show the message's repr.
        return Exception.__str__(self)


class InvalidError(Error, ValueError):
    """An argument or setting cannot work."""


class ConflictError(Error, ValueError):
    """Something disagrees with what is stored, what was saved, or another rank."""


class NotFoundError(Error, KeyError, ValueError):
    """There is no such dataset, version, field or key."""


class BudgetError(Error, MemoryError, ValueError):
    """The request is beyond the daemon's memory budget or the user's quota, or memory ran out."""


class StorageError(Error, OSError):
    """The disk or the system failed."""


class DamagedError(StorageError):
    """Stored bytes fail their checksum."""


class QuotaError(StorageError):
    """A write would take the dataset beyond its disk quota."""


class AccessError(Error, PermissionError):
    """The dataset or the socket is not this user's to use in that way."""


class BusyError(Error, OSError):
    """The dataset is in use, or the daemon has no room for another connection."""


class UnavailableError(Error, ConnectionError):
    """No daemon listens."""


class TimedOutError(Error, TimeoutError):
    """The daemon, or another rank, stayed away too long."""


class ProtocolError(Error, OSError):
    """Daemon, client, store or state are too far apart in version."""


class EndlessError(Error, TypeError):
    """A loader that follows a dataset was asked for its length."""


class UsageError(Error, RuntimeError, ValueError):
    """An object was used after it was closed, or where it cannot work."""


class EncodeError(Error, RuntimeError):
    """A fill's `encode` raised. On that rank, its exception is this one's cause."""

    keys: list[int | str]
    """Those of the call that raised."""


class DataWarning(UserWarning):
    """Data is left out, repeated, older or inexact, or a follower waits for nobody."""


def warn(message: str, category: type[Warning] = DataWarning) -> None:
    """Warns at the line that called into this package."""
    level, package = 1, os.path.dirname(__file__) + os.sep
    while sys._getframe(level - 1).f_code.co_filename.startswith(package):
        level += 1
    warnings.warn(message, category, stacklevel=level)


END = 1
INTERRUPTED = 11
BY_STATUS: dict[int, type[Error]] = {
    2: InvalidError,
    3: NotFoundError,
    4: ConflictError,
    5: BudgetError,
    6: BudgetError,
    7: StorageError,
    8: DamagedError,
    9: UnavailableError,
    10: TimedOutError,
    12: BusyError,
    13: ProtocolError,
    14: UsageError,
    15: AccessError,
    16: QuotaError,
}
