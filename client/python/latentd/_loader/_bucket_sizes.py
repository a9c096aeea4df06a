"""A batch size that is a function of a bucket's shapes."""

from __future__ import annotations

import ctypes as c
from collections.abc import Callable
from typing import Any

from latentd._errors import UsageError
from latentd._ffi import _arguments, _structs

Shapes = dict[str, tuple[int | None, ...]]
BatchSize = int | Callable[[Shapes], int] | None

_ANY_LENGTH = 2**64 - 1
_CALLBACK = c.CFUNCTYPE(c.c_uint64, c.c_void_p, c.POINTER(_structs.Tensor), c.c_size_t)


class BucketSizer:
    """Calls the function once for each bucket. A pickle has only the answers."""

    def __init__(
        self,
        option: str,
        function: Callable[[Shapes], int] | None,
        answers: dict[tuple[Any, ...], int] | None = None,
    ) -> None:
        self.option, self._function, self._answers = option, function, answers or {}
        self.error: BaseException | None = None
        """What the function raised, which cannot pass through the library."""
        self._callback = _CALLBACK(self._answer)
        self.address = c.cast(self._callback, c.c_void_p)

    def _answer(self, _: int, fields: Any, count: int) -> int:
        try:
            return self._size_of(
                {
                    field.name.decode(): tuple(
                        None if size == _ANY_LENGTH else size for size in field.shape[: field.rank]
                    )
                    for field in fields[:count]
                }
            )
        except BaseException as error:
            self.error = error
            return 0

    def _size_of(self, shapes: Shapes) -> int:
        if (bucket := tuple(shapes.items())) not in self._answers:
            if self._function is None:
                raise UsageError(
                    f"a pickled loader has no {self.option} for the new bucket {shapes}; load the "
                    "state before pickling it"
                )
            label = f"{self.option} for the bucket {shapes}"
            self._answers[bucket] = _arguments.integer(label, self._function(shapes), 1)
        return self._answers[bucket]

    def __reduce__(self) -> tuple[Any, ...]:
        return BucketSizer, (self.option, None, self._answers)
