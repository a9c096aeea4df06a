"""A capture is a series of fills. While one runs, a thread reads and tokenises the next one's data,
so a corpus of any size starts at once and is never all in memory."""

from __future__ import annotations

import itertools
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from latentd import _encoding, _mesh
from latentd._capture import batches, documents, tokens
from latentd._capture.batches import Batch, Samples
from latentd._capture.model import Model, torch_dtype
from latentd._errors import ConflictError, InvalidError, NotFoundError, StorageError, warn
from latentd._ffi import _arguments
from latentd._ffi._arguments import Key
from latentd._fill import _fill
from latentd._fill._group import RankGroup
from latentd._remote import is_location

if TYPE_CHECKING:
    from latentd._cache import Cache
    from latentd._dataset import Dataset

FIRST_FILL_TOKENS, MOST_FILL_TOKENS = 1 << 17, 1 << 26
_MOST_GIVEN_BATCHES = 256
_USUAL_CONTEXT, _USUAL_DOCUMENT = 1024, 2048


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `Cache.capture`, as the user gave them."""

    name: Any
    model: Any
    data: Any
    layers: Any
    hooks: Any
    context: int | None
    tokens: int | None
    concatenate: bool | None
    column: str | None
    batch_tokens: int
    preprocessor: Any
    revision: str | None
    dtype: Any
    stored_dtype: Any
    device: Any
    fingerprint: Mapping[str, Any] | None
    on_error: str
    encoding: _encoding.Option
    mesh: Any
    timeout: float
    progress: bool
    layout: str | None
    storage_options: Mapping[str, Any] | None


class _Corpus:
    """The data as batches, and what the fingerprint says of how they are made."""

    def __init__(self, options: Options, model: Model, listing: Any, found: Any) -> None:
        self.fingerprint: dict[str, Any] = {}
        self.tokenizing: tokens.Tokenizing | None = None
        self.has_ended = False
        self.limit = _arguments.count("tokens", options.tokens) or _arguments.INT64_MAX
        size = _arguments.integer("batch_tokens", options.batch_tokens, 1)
        if isinstance(found, list):
            processor = options.preprocessor or model.load("AutoImageProcessor")
            self.batches = batches.of_images(listing, found, model, processor, size, self.limit)
            return
        first = next(found, None)
        if first is None:
            raise InvalidError("the data has no document that is not empty")
        found = itertools.chain([first], found)
        if documents.is_batch(first.value):
            self.batches = batches.of_given(found, self.limit)
        else:
            samples = self._tokenized(options, model, found, tokens.kind_of(first.value))
            self.batches = batches.of_tokens(samples, model, size, self.limit)

    def _tokenized(self, options: Options, model: Model, found: Any, kind: str) -> Any:
        tokenizer = options.preprocessor
        if tokenizer is None and kind != "token ids":
            tokenizer = model.load("AutoTokenizer")
        concatenate = options.concatenate
        if concatenate is None:
            concatenate = kind == "text" and model.is_causal
        longest = getattr(model.config, "max_position_embeddings", None) or 2**31
        context = _arguments.count("context, for this model,", options.context, longest) or min(
            _USUAL_CONTEXT if concatenate else _USUAL_DOCUMENT,
            getattr(tokenizer, "model_max_length", longest),
            longest,
        )
        self.fingerprint = {"context": context, "concatenate": bool(concatenate)}
        self.tokenizing = tokens.Tokenizing(tokenizer, context, model.vocabulary)
        return self.tokenizing.samples(
            found,
            kind,
            concatenate=bool(concatenate),
            is_causal=model.is_causal or model.config is None,
        )

    def take(self, wanted: int) -> list[Batch]:
        """A little more than so many tokens, so as to end where the share that is read is known."""
        taken, count = [], 0
        for batch in self.batches:
            taken.append(batch)
            count += batch.tokens
            is_enough = count >= wanted and batch.share is not None
            is_given = isinstance(batch, batches.GivenBatch)
            if is_enough or self.has_ended or (is_given and len(taken) == _MOST_GIVEN_BATCHES):
                return taken
        self.has_ended = True
        return taken


class _Runner:
    """The `encode` of each fill. It runs a key's whole batch, and keeps the last one's samples."""

    def __init__(self, model: Model, dtype: Any, threads: ThreadPoolExecutor) -> None:
        self._model, self._dtype, self._threads = model, dtype, threads
        self._batches: list[Batch] = []
        self.number_of: dict[Key, int] = {}
        self._inputs: dict[int, Future[Any]] = {}
        self._last: Samples = {}

    def begin(self, some: list[Batch]) -> None:
        self._batches, self._inputs = some, {}
        self.number_of = {key: n for n, batch in enumerate(some) for key in batch.stamps}

    def prefetch(self, keys: list[Key]) -> None:
        if keys[0] not in self._last and (number := self.number_of[keys[0]]) not in self._inputs:
            self._inputs[number] = self._threads.submit(self._batches[number].inputs)

    def samples(self, key: Key) -> Samples:
        if key not in self._last:
            self.prefetch([key])
            self._last, number = {}, self.number_of[key]
            inputs = self._inputs.pop(number).result()
            outputs = {} if inputs is None else self._model.run(inputs, self._dtype)
            self._last = self._batches[number].cut(outputs)
        return self._last

    def encode(self, keys: list[Key]) -> Iterator[dict[str, Any]]:
        for key in keys:
            if isinstance(sample := self.samples(key)[key], Exception):
                raise sample
            yield sample


class _Progress(_fill.Progress):
    """One bar of tokens, over all the fills."""

    def __init__(self, label: str, total: int | None, shown: bool) -> None:
        super().__init__(label, shown, lambda: 0)
        self.bar = tqdm(desc=label, total=total, unit="token", unit_scale=True, disable=not shown)
        self.before = self.tokens = 0

    def begin(self, tokens: int) -> None:
        self.before, self.tokens = self.before + self.tokens, tokens

    def show(self, done: int, total: int) -> None:
        self.bar.update(max(0, self.before + self.tokens * done // max(total, 1) - self.bar.n))


def _bytes_of_token(samples: Samples, tokens: int, encoding: _encoding.Request) -> float:
    def stored(field: str, tensor: Any) -> float:
        is_float = getattr(tensor, "is_floating_point", lambda: False)()
        bits = _encoding.bits_of(encoding.get(field, encoding.get(None, 0))) if is_float else 0
        return float(tensor.numel() * (bits + 0.5) / 8 if bits else tensor.nbytes)

    made = [sample for sample in samples.values() if not isinstance(sample, Exception)]
    size = sum(stored(*pair) for sample in made for pair in sample.items())
    return 1.01 * size * len(samples) / max(len(made), 1) / tokens


def _room(cache: Cache, options: Options) -> tuple[int, float]:
    """The bytes that the dataset has, and those that it can still take."""
    shown: dict[str, Any] = {}
    with suppress(NotFoundError):
        shown = cache.show(options.name, storage_options=options.storage_options)
    if not is_location(options.name):
        has, free = shown.get("disk_bytes", 0), cache.status()["disk"]["free_bytes"]
        return has, min(free, shown["quota_bytes"] - has) if shown.get("quota_bytes") else free
    if "://" in (folder := os.path.expanduser(options.name)):
        return shown.get("bytes", 0), float("inf")
    while not os.path.exists(folder := os.path.abspath(folder)):
        folder = os.path.dirname(folder)
    return shown.get("bytes", 0), shutil.disk_usage(folder).free


def _size(count: float, unit: str) -> str:
    return f"{tqdm.format_sizeof(count)}{unit}"


def _announce(cache: Cache, options: Options, total: int | None, each: float, shown: bool) -> None:
    if total is None:
        text = f"{_size(each * 1e6, 'B')} for each million tokens"
    else:
        text = f"about {_size(total * each, 'B')} for {_size(total, ' tokens')}"
    if shown:
        print(f"{str(options.name)!r} needs {text}.", file=sys.stderr)
    has, room = _room(cache, options)
    if total is not None and total * each - has > room:
        raise StorageError(
            f"{str(options.name)!r} needs {text}, and has room for {_size(has + room, 'B')}; "
            f'capture tokens={int((has + room) / each * 0.95)}, pass encoding="int8" or fewer '
            "layers, or write to a bucket"
        )


def _expected_tokens(corpus: _Corpus, first: list[Batch]) -> int | None:
    count, share = sum(batch.tokens for batch in first), 1 if corpus.has_ended else first[-1].share
    if share:
        return max(count, min(int(count / share), corpus.limit))
    return None if corpus.limit == _arguments.INT64_MAX else corpus.limit


def _open(options: Options) -> tuple[Model, _Corpus]:
    listing = documents.listing_of(options.data)
    images = listing.ending(*documents.IMAGES) if listing else []
    model = Model(options.model, options.revision, options.dtype, options.device)
    model.choose_tower(bool(images))
    model.set_hooks(options.layers, options.hooks)
    found = images or documents.read(options.data, listing, options.column)
    with model.evaluating():
        return model, _Corpus(options, model, listing, found)


def _fill_options(
    options: Options, fingerprint: Any, runner: _Runner, some: list[Batch], progress: _Progress
) -> _fill.Options:
    stamps = {key: stamp for batch in some for key, stamp in batch.stamps.items()}
    return _fill.Options(
        name=options.name,
        keys=list(stamps),
        encode=runner.encode,
        fingerprint=fingerprint,
        stamps=stamps,
        batch_size=1,
        on_error=options.on_error,
        retry_failed=False,
        prune=False,
        allow_nonfinite=False,
        size_limit=None,
        encoding=options.encoding,
        calibration=None,
        mesh=options.mesh,
        partitioned=False,
        timeout=options.timeout,
        progress=progress,
        layout=options.layout,
        storage_options=options.storage_options,
        batching=_fill.Batching(runner.number_of.__getitem__, runner.prefetch),
    )


def capture(cache: Cache, options: Options) -> Dataset:
    encoding = _encoding.requested(options.encoding, None)
    model, corpus = _open(options)
    dtype = torch_dtype("stored_dtype", options.stored_dtype) or model.dtype
    fingerprint = model.fingerprint() | corpus.fingerprint | dict(options.fingerprint or {})
    group = RankGroup(_mesh.members(options.mesh), options.timeout)
    shown, wanted = bool(options.progress) and group.rank == group.ranks[0], FIRST_FILL_TOKENS
    with ExitStack() as stack:
        stack.enter_context(model.evaluating())
        threads = stack.enter_context(ThreadPoolExecutor(2))
        # After a failure, this stops the thread that reads ahead.
        stack.callback(setattr, corpus, "has_ended", True)
        if not (some := corpus.take(wanted)):
            raise InvalidError(
                f"the data does not fill one context of {corpus.fingerprint.get('context')} "
                "tokens; pass a smaller `context`, or concatenate=False"
            )
        runner = _Runner(model, dtype, threads)
        runner.begin(some)
        each = _bytes_of_token(runner.samples(next(iter(some[0].stamps))), some[0].tokens, encoding)
        total = _expected_tokens(corpus, some)
        _announce(cache, options, total, each, shown)
        progress = _Progress(f"capturing {str(options.name)!r}", total, shown)
        stack.enter_context(closing(progress.bar))
        kept: list[Key] = []
        while some:
            wanted = min(4 * wanted, MOST_FILL_TOKENS)
            following = threads.submit(corpus.take, wanted)
            progress.begin(sum(batch.tokens for batch in some))
            try:
                dataset = _fill.fill(
                    cache, _fill_options(options, fingerprint, runner, some, progress)
                )
            except ConflictError as error:
                if "hooks" in str(error):
                    hint = "Capture other layers under a new name, and `join` the two"
                    error.args = (f"{error}. {hint}",)
                raise
            kept += dataset.keys()
            runner.begin(some := following.result())
        progress.bar.total = progress.bar.n
    if corpus.tokenizing and corpus.tokenizing.truncated and group.rank == group.ranks[0]:
        warn(
            f"{corpus.tokenizing.truncated} documents are longer than the context of "
            f"{corpus.fingerprint['context']} tokens, and lose their ends"
        )
    whole = cache.dataset(options.name, dataset.version, storage_options=options.storage_options)
    return whole if len(whole) == len(kept) else whole.select(kept)
