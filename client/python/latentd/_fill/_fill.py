"""Encoding once. The ranks of one daemon get their keys from it; _nodes.py does the rest."""

from __future__ import annotations

import hashlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from latentd import _encoding, _mesh
from latentd._dist import _agreement, _rendezvous
from latentd._errors import DataWarning, InvalidError, StorageError
from latentd._ffi import _arguments
from latentd._ffi._arguments import Key
from latentd._fill import _calibration, _failures
from latentd._fill._group import RankGroup
from latentd._fill._leases import Stamps
from latentd._fill._worker import Encoder, Work
from latentd._loader._request import choice
from latentd._remote import is_location

if TYPE_CHECKING:
    from latentd._cache import Cache
    from latentd._dataset import Dataset

_CALL = _rendezvous.Task(
    "call this fill",
    "Inside main_process_first() or Lightning's prepare_data(), the other ranks cannot come: call "
    "fill outside it, or in setup(), and all ranks share the work. To fill on one rank alone, pass "
    "mesh=latentd.Mesh()",
)


def _hash_file(path: str | os.PathLike[str]) -> str:
    try:
        with open(os.fspath(path), "rb") as file:
            digest = hashlib.sha256()
            while block := file.read(1 << 18):
                digest.update(block)
            return digest.hexdigest()
    except OSError as error:
        raise StorageError(f"cannot stamp {os.fspath(path)!r}: {error.strerror}") from error
    except (TypeError, ValueError):
        raise InvalidError(f"{path!r} is not a path") from None


def stamp_files(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Each file's SHA-256, for `Cache.fill`. Copying or touching a file leaves its stamp alone."""
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(_hash_file, _arguments.listed("paths", paths)))


def _stamp_text(stamp: Any) -> bytes | None:
    if stamp is None:
        return None
    return _arguments.json_text("a stamp", stamp.hex() if isinstance(stamp, bytes) else stamp)


def _pair(keys: list[Any], stamps: Any) -> Stamps:
    listed = [_arguments.plain_key(key) for key in keys]
    if isinstance(stamps, Mapping):
        stamps = {_arguments.without_path(key): stamp for key, stamp in stamps.items()}
        if lacking := [key for key in listed if key not in stamps]:
            raise InvalidError(f"`stamps` lacks {len(lacking)} of the keys, such as {lacking[0]!r}")
        stamps = [stamps[key] for key in listed]
    stamps = [None] * len(listed) if stamps is None else _arguments.listed("stamps", stamps)
    if len(stamps) != len(listed):
        raise InvalidError(f"there are {len(stamps)} stamps for {len(listed)} keys")
    paired: Stamps = {}
    for key, text in zip(listed, map(_stamp_text, stamps), strict=True):
        if paired.setdefault(key, text) != text:
            raise InvalidError(f"key {key!r} is listed twice, with different stamps")
    return paired


def _with_paths(encode: Encoder, keys: list[Any]) -> Encoder:
    """Keys that were given as paths reach `encode` as those paths."""
    paths = {os.fsdecode(key): key for key in keys if isinstance(key, os.PathLike)}
    return (lambda some: encode([paths.get(key, key) for key in some])) if paths else encode


def _summary(values: list[Any]) -> str:
    return f"{len(values)} with the hash {hashlib.sha256(repr(values).encode()).hexdigest()[:16]}"


def _hash_fingerprint(fingerprint: Any) -> str:
    text = _arguments.json_text("the fingerprint", fingerprint)
    return f"one with the hash {hashlib.sha256(text).hexdigest()[:16]}"


class Progress:
    """One bar for all ranks, which appears only if there is work."""

    def __init__(self, label: str, shown: bool, failed: Callable[[], int]) -> None:
        self.label, self._shown, self._failed = label, shown, failed
        self._bar: Any = None

    def show(self, done: int, total: int) -> None:
        if self._bar is None and self._shown and done < total:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=total, initial=done, desc=self.label, unit="sample")
        if self._bar is not None:
            if failed := self._failed():
                self._bar.set_postfix_str(f"{failed} failed", refresh=False)
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


@dataclass(frozen=True)
class Batching:
    """Fixes which keys share a call of `encode`, in place of `batch_size`."""

    number_of: Callable[[Key], int]
    prefetch: Callable[[list[Key]], None]
    """Gets each call's keys one call ahead."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `Cache.fill`, as the user gave them."""

    name: Any
    keys: Iterable[_arguments.KeyLike]
    encode: Encoder
    fingerprint: Mapping[str, Any] | None
    stamps: Iterable[Any] | Mapping[Any, Any] | None
    batch_size: int
    on_error: str
    retry_failed: bool
    prune: bool
    allow_nonfinite: bool
    size_limit: int | None
    encoding: _encoding.Option
    calibration: Mapping[str, Any] | None
    mesh: Any
    partitioned: bool
    timeout: float
    progress: bool | Progress
    layout: str | None
    storage_options: Mapping[str, Any] | None
    batching: Batching | None = None


class Job:
    """A fill's checked arguments, and what it has opened."""

    def __init__(self, cache: Cache, options: Options, group: RankGroup, closing: ExitStack):
        _mesh.check_type(options.mesh)
        if not callable(options.encode):
            raise InvalidError(f"encode must be a function, not a {type(options.encode).__name__}")
        keys = _arguments.listed("keys", options.keys)
        self.name, self.group = _arguments.without_path(options.name), group
        self.stamps, self.encode = _pair(keys, options.stamps), _with_paths(options.encode, keys)
        _arguments.keys(list(self.stamps))
        self.batch_size = _arguments.integer("batch_size", options.batch_size, 1)
        self.batching = options.batching
        skips = choice("on_error", options.on_error, ("raise", "skip")) == "skip"
        self.failures = _failures.Failures(skips, group)
        self.prune, self.partitioned = bool(options.prune), bool(options.partitioned)
        if self.partitioned and is_location(options.name):
            raise InvalidError("every node reads all of a location, so leave `partitioned` out")
        self.encoding = _encoding.requested(options.encoding, options.calibration)
        self.calibrations: _encoding.Calibrations = {}
        """Those that all ranks use."""
        self.writer = cache._open_writer(
            options.name,
            options.fingerprint,
            options.size_limit,
            options.allow_nonfinite,
            options.layout,
            options.storage_options,
            fill=True,
        )
        # Closing flushes what is finished, and lets the others have the keys that are not.
        closing.callback(self.writer._handle.close)
        if self.encoding:
            self.writer._encode(self.encoding)
        shown = bool(options.progress) and group.rank == group.ranks[0]
        self.progress = Progress(f"encoding {self.name!r}", shown, self.failures.count)
        if isinstance(options.progress, Progress):
            self.progress = options.progress
        closing.callback(self.progress.close)
        if skips:
            self._review_failures(bool(options.retry_failed))

    def _review_failures(self, retry: bool) -> None:
        """Before any rank starts. Where no key ever worked, a failure says nothing of its key."""
        if is_location(self.name):
            from latentd._remote.filling import LocationFill

            has_worked, self.failures.earlier = LocationFill(self).review_failures(retry)
        else:
            cache = self.writer._cache
            has_worked = bool(cache.show(self.name)["fields"])
            omissions = _failures.stored_in(cache, self.name)
            with self.open(
                {key: self.stamps[key] for key in self.stamps if omissions.get(key)}
            ) as work:
                if retry or not has_worked:
                    work.forget(itertools.compress(work.keys, work.omitted))
                else:
                    self.failures.earlier = int(work.omitted.sum())
        self.failures.is_proven = retry and has_worked

    def cut(self, keys: Iterable[Key]) -> Iterator[list[Key]]:
        """Into calls of `encode`."""
        if self.batching is None:
            rest = iter(keys)
            return iter(lambda: list(itertools.islice(rest, self.batch_size)), [])
        number_of = self.batching.number_of
        return (list(some) for _, some in itertools.groupby(sorted(keys, key=number_of), number_of))

    def share_of(self, todo: list[Key], turn: int) -> Iterator[list[Key]]:
        """This rank's calls, which a counter hands out. It shows the progress of all ranks."""
        calls, group, own = list(self.cut(todo)), self.group, itertools.count()
        done, alone = len(self.stamps) - len(todo), len(group.ranks) == 1

        def taken() -> Iterator[list[Key]]:
            while (number := next(own) if alone else group.add(f"next/{turn}", 1) - 1) < len(calls):
                if self.batching is not None:
                    self.batching.prefetch(calls[number])
                yield calls[number]

        ours = taken()
        if self.batching is not None:
            ours = (keys for keys, _ in itertools.pairwise(itertools.chain(ours, [[]])))
        self.progress.show(done, len(self.stamps))
        for keys in ours:
            group.check()
            yield keys
            if alone:
                done += len(keys)
            else:
                group.add("progress", 1)
                done = len(self.stamps) - len(todo) + group.add(f"done/{turn}", len(keys))
            self.progress.show(done, len(self.stamps))

    def open(self, stamps: Stamps | None = None) -> Work:
        listed = self.stamps if stamps is None else stamps
        return Work(self.writer, listed, self.group.timeout, self.encode, self.failures)


def _note(cache: Cache, job: Job, fingerprint: Any) -> dict[str, Any]:
    if len(job.group.ranks) == 1:
        return {"node": ""}
    keys = sorted(job.stamps)
    stored = [each.content for each in job.writer._calibrations().values()]
    return {
        "node": cache.status()["instance"],
        "name": job.name,
        "keys": _summary(keys),
        "stamps": _summary([job.stamps[key] for key in keys]),
        "fingerprint": None if fingerprint is None else _hash_fingerprint(fingerprint),
        "encoding": sorted([str(name), _encoding.name_of(of)] for name, of in job.encoding.items()),
        "calibration": _summary(stored) if stored else None,
        "skips failures": job.failures.skips,
        "prune": job.prune,
        "partitioned": job.partitioned,
    }


def _find_nodes(notes: _rendezvous.Notes) -> tuple[list[list[int]], int | None]:
    """The ranks of each node, and one whose dataset has calibrations."""
    advice = "Call fill with the same arguments on every rank"
    own = ("node", "fingerprint", "calibration")
    names = [name for name in next(iter(notes.values())) if name not in own]
    _agreement.require_equal(notes, names, advice)
    stated = {rank: note for rank, note in notes.items() if note.get("fingerprint")}
    _agreement.require_equal(stated, ["fingerprint"], advice)
    holders = {rank: note for rank, note in notes.items() if note.get("calibration")}
    _agreement.require_equal(
        holders,
        ["calibration"],
        "The nodes encoded this dataset in separate runs; remove it on all but one, and fill again",
    )
    nodes = [sorted(group) for group in _agreement.grouped(notes, "node").values()]
    return nodes, min(holders, default=None)


def _fill_one_node(job: Job) -> Dataset:
    with job.open() as work:
        job.progress.show(work.done, len(work.keys))
        while True:
            keys = work.take(job.batch_size)
            job.group.check()
            job.progress.show(work.done, len(work.keys))
            if keys is None:
                return work.finish(job.prune)
            if keys:
                work.encode(keys)


def _fill_alone(job: Job) -> Dataset:
    with job.open() as work:
        for keys in job.share_of(list(itertools.compress(work.keys, work.missing)), 0):
            work.encode(keys)
        work.settle()
        return work.finish(job.prune)


def _run(job: Job, nodes: list[list[int]], size_limit: int | None) -> Dataset:
    if is_location(job.name):
        from latentd._remote.filling import fill_location

        return fill_location(job)
    if len(nodes) == 1 and job.batching is None:
        return _fill_one_node(job)
    if len(job.group.ranks) == 1:
        return _fill_alone(job)
    if size_limit is not None:
        raise InvalidError(
            f"a size limit is for one node, and this fill has {len(nodes)}; give each node a fill "
            "of its own with `mesh`"
        )
    from latentd._fill._nodes import fill_nodes

    return fill_nodes(job, nodes)


def fill(cache: Cache, options: Options) -> Dataset:
    group = RankGroup(_mesh.members(options.mesh), _arguments.seconds("timeout", options.timeout))
    jobs: list[Job] = []
    with ExitStack() as closing:

        def prepare() -> dict[str, Any]:
            jobs.append(Job(cache, options, group, closing))
            return _note(cache, jobs[0], options.fingerprint)

        nodes, holder = _rendezvous.meet(group.ranks, group.timeout, prepare, _find_nodes, _CALL)
        group.connect()
        try:
            if jobs[0].prune and not jobs[0].stamps:
                message = (
                    f"this fill has no keys, so prune=True leaves no sample in the newest version "
                    f"of dataset {options.name!r}; if a glob matched nothing, the samples are "
                    "still in the version before"
                )
                warnings.warn(message, DataWarning, stacklevel=3)
            if jobs[0].encoding or holder is not None:
                _calibration.share(jobs[0], holder)
            dataset = _run(jobs[0], nodes, options.size_limit)
        except BaseException as error:
            group.report(error)
            raise
    if jobs[0].failures.skips and jobs[0].stamps and not dataset.fields:
        failed = dataset.failed
        if failed.keys() >= jobs[0].stamps.keys():
            raise _failures.none_worked("its", {key: failed[key] for key in jobs[0].stamps})
    return dataset
