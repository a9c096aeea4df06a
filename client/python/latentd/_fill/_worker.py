"""One process's part in a fill: calling `encode`, and writing the results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from typing import Any

from latentd._errors import EncodeError, Error, InvalidError
from latentd._ffi._arguments import Key
from latentd._fill._failures import Failures, Omissions, message_of
from latentd._fill._leases import Leases, Stamps
from latentd._tensors import _download, _inputs
from latentd._writer import Fields, Writer

Encoder = Callable[[list[Any]], Iterable[Fields | tuple[Fields, Any] | None]]


def _encoded(encode: Encoder, keys: list[Key]) -> list[Any]:
    named = f"key {keys[0]!r}" if len(keys) == 1 else "keys " + ", ".join(map(repr, keys[:64]))
    named += f" and {len(keys) - 64} more" if len(keys) > 64 else ""
    try:
        given = encode(list(keys))
        listable = isinstance(given, Iterable) and not isinstance(given, Mapping)
        results = list(given) if listable else None
    except Exception as cause:
        error = EncodeError(f"encode raised {cause!r} for {named}; all that was finished is kept")
        error.keys = keys
        raise error from cause
    # With one missing, the others could be stored under the wrong keys.
    if results is None or len(results) != len(keys):
        found = f"a {type(given).__name__}" if results is None else f"{len(results)} samples"
        raise InvalidError(
            f"encode gave {found} for {named}; it must give a list with a dict for each key"
        )
    return results


class Encoding:
    """Calls `encode`, and writes its results."""

    def __init__(self, encode: Encoder, failures: Failures) -> None:
        self._encode, self.failures = encode, failures
        self._held: tuple[list[Key], list[Any], _download.Download, bool] | None = None
        """The keys, meta and fields of the last call, while they come from the GPU."""
        self._again: list[Key] = []
        """Keys of a call that failed, of which each is to be tried alone."""
        self.failed: list[Key] = []

    def write(self, key: Key, fields: Fields, meta: Any) -> None:
        raise NotImplementedError

    def omit(self, omissions: Omissions) -> None:
        raise NotImplementedError

    def encode(self, keys: list[Key]) -> None:
        """Results on a GPU are stored after the next call, which their download overlaps."""
        alone = len(keys) == 1
        keys, metas, samples = self._call(keys)
        if _download.has_gpu_tensors(samples):
            frozen = [_download.frozen_meta(meta) for meta in metas]
            held = keys, frozen, _download.Download(samples), alone
            try:
                self._store_held()
            finally:
                self._held = held
        else:
            self._store_held()
            self.store(keys, metas, samples, alone)
        self._try_alone()

    def settle(self) -> None:
        self._store_held()
        self._try_alone()

    def store(self, keys: list[Key], metas: list[Any], samples: list[Any], alone: bool) -> None:
        """A sample that is refused does not cost the others of its call."""
        refusals: list[Error] = []
        for key, fields, meta in zip(keys, samples, metas, strict=True):
            try:
                self.write(key, fields, meta)
                self.failures.is_proven = True
            except InvalidError as error:
                if self.failures.tolerates_refusal(error):
                    self._failed([key], alone, str(error).partition("; ")[0], error)
                else:
                    refusals.append(InvalidError(f"key {key!r} is refused: {error}"))
        if refusals:
            raise refusals[0]

    def _call(self, keys: list[Key]) -> tuple[list[Key], list[Any], list[Any]]:
        """The keys that gave a sample, with their metas and fields."""
        try:
            results = dict(zip(keys, _encoded(self._encode, keys), strict=True))
        except EncodeError as error:
            if not self.failures.tolerates(error):
                raise
            cause = error.__cause__ or error
            self._failed(keys, len(keys) == 1, message_of(cause), cause)
            return [], [], []
        if unwanted := [key for key, result in results.items() if result is None]:
            self.failures.is_proven = True
            self.omit(dict.fromkeys(unwanted))
        pairs = {
            key: result if isinstance(result, tuple) and len(result) == 2 else (result, None)
            for key, result in results.items()
            if result is not None
        }
        return list(pairs), [meta for _, meta in pairs.values()], [of for of, _ in pairs.values()]

    def _failed(self, keys: list[Key], alone: bool, message: str, cause: BaseException) -> None:
        if alone:
            self.failures.suspect(keys[0], message, cause)
            self.failed += keys
            self.omit({keys[0]: message})
        else:
            self._again += keys

    def _try_alone(self) -> None:
        while self._again:
            keys, metas, samples = self._call([self._again.pop(0)])
            on_gpu = _download.has_gpu_tensors(samples)
            self.store(keys, metas, _download.Download(samples).wait() if on_gpu else samples, True)

    def _store_held(self) -> None:
        if self._held is not None:
            (keys, metas, download, alone), self._held = self._held, None
            self.store(keys, metas, download.wait(), alone)


class Work(Leases, Encoding):
    """Encodes keys for the daemon of this node."""

    def __init__(
        self, writer: Writer, stamps: Stamps, patience: float, encode: Encoder, failures: Failures
    ) -> None:
        Leases.__init__(
            self, writer, stamps, patience, skip_unwanted=True, skip_failed=failures.skips
        )
        Encoding.__init__(self, encode, failures)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with closing(self._handle):
            if kind is None:
                self.settle()
                return
            with suppress(Error):
                self._store_held()
            with suppress(Error):
                if not self.failures.is_proven:
                    self.forget(self.failed)

    def take(self, most: int) -> list[Key] | None:
        if self._held is not None:
            if keys := self.take_more(most):
                return keys
            self.settle()
        return super().take(most)

    def omit(self, omissions: Omissions) -> None:
        self.failures.add(omissions)
        super().omit(omissions)

    def write(self, key: Key, fields: Fields, meta: Any) -> None:
        self.write_prepared(
            _inputs.prepare(fields, [key], [meta], None, batched=False, replace=True)
        )
