"""The connection to a daemon."""

from __future__ import annotations

import ctypes as c
import importlib
import json
import os
import time
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast

from latentd import _encoding, _native, _programs
from latentd._dataset import Dataset
from latentd._errors import InvalidError, NotFoundError, TimedOutError, UsageError, warn
from latentd._ffi import _arguments, _library, _structs
from latentd._ffi._arguments import KeyLike, Who
from latentd._ffi._handle import Handle
from latentd._ffi._library import lib
from latentd._fill import _fill
from latentd._fill._worker import Encoder
from latentd._join import Join
from latentd._loader._request import name_array, names
from latentd._remote import GRACE_SECONDS, STAGING, is_location
from latentd._tensors import _dtypes
from latentd._writer import Writer

if TYPE_CHECKING:
    from typing_extensions import Self

    from latentd._remote.attach import Attachment

Path = str | os.PathLike[str]
Layout = Literal["rows", "samples"]


class _Closable(Protocol):
    def close(self) -> None: ...


class Cache:
    """A daemon's datasets. Make one with `connect`. Threads may share it."""

    def __init__(
        self, socket: Path | None, store: Path | None, timeout: float, memory: int | None = None
    ) -> None:
        if memory is not None and store is None:
            raise InvalidError(
                "`memory` is for a daemon that `store` starts; a service has its own --memory"
            )
        self._memory = _arguments.count("memory, in bytes,", memory) or None
        self._socket = None if socket is None else _arguments.path("socket", socket)
        self._store = None if store is None else _arguments.path("store", store)
        self._timeout = _arguments.seconds("timeout", timeout)
        options = _structs.Options(
            struct_size=c.sizeof(_structs.Options),
            timeout_ms=_arguments.milliseconds(self._timeout),
            socket=None if self._socket is None else os.fsencode(self._socket),
            store=None if self._store is None else os.fsencode(self._store),
            daemon=os.fsencode(_programs.path("latentd")),
            interrupted=_native.INTERRUPTED,
            show_progress=os.environ.get("LATENTD_PROGRESS") != "0",
            memory=self._memory or 0,
        )
        address = _library.call_for_address(lib.latentd_connect, c.byref(options))
        self._handle = Handle(address, lib.latentd_disconnect, "cache")
        self._children: weakref.WeakValueDictionary[int, _Closable] = weakref.WeakValueDictionary()
        self._attachments: dict[str, Attachment] = {}
        """The locations that it has opened, by the daemon's names for them."""
        self._written_with: dict[str, Mapping[str, Any]] = {}
        """The storage options of the locations for which it has opened writers."""

    def writer(
        self,
        name: Path,
        fingerprint: Mapping[str, Any] | None = None,
        *,
        allow_nonfinite: bool = False,
        size_limit: int | None = None,
        encoding: _encoding.Option = None,
        calibration: Mapping[str, Any] | None = None,
        layout: Layout | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Writer:
        """Opens a dataset or a location for writing, and makes it if need be.

        `fingerprint` says what makes the data (model, revision, layer). It must equal the one that
        the dataset was made with. Samples with NaN or infinity need `allow_nonfinite`.

        `size_limit` keeps a new dataset within so many bytes of disk: its oldest samples are
        dropped once every follower has passed them, and until then writes wait for room.

        `encoding` stores fields of a new dataset in fewer bits, as in {"resid": "int8"}; "int6" and
        "int4" are the others, and one alone is for all fields that can be encoded. `calibration`
        has rows by field, from which each channel's mean and scale are taken; by default they are
        the first write's. A dataset that has samples keeps its encodings and their calibration.

        At a location, `flush` makes samples durable on this node, and `commit` publishes them.
        `layout` and `storage_options` are as for `copy`.
        """
        request = _encoding.requested(encoding, calibration)
        writer = self._open_writer(
            name, fingerprint, size_limit, allow_nonfinite, layout, storage_options, fill=False
        )
        with ExitStack() as undo:
            undo.callback(writer._handle.close)
            if request:
                writer._encode(request)
            undo.pop_all()
        return writer

    def _open_writer(
        self,
        name: Path,
        fingerprint: Any,
        size_limit: Any,
        allow_nonfinite: bool,
        layout: str | None,
        storage_options: Mapping[str, Any] | None,
        *,
        fill: bool,
    ) -> Writer:
        if is_location(name):
            writer: Writer = _remote("writing").LocationWriter(
                self,
                name,
                fingerprint,
                allow_nonfinite=bool(allow_nonfinite),
                size_limit=size_limit,
                layout=layout,
                storage_options=_remote().options_for(self, name, storage_options),
                for_fill=fill,
            )
            self._adopt(writer)
            _remote().remember_options(self, name, storage_options)
            return writer
        if layout is not None or storage_options is not None:
            raise InvalidError(
                f"layout and storage_options are for a location, and {name!r} has no slash"
            )
        text = None if fingerprint is None else _arguments.json_text("the fingerprint", fingerprint)
        options = _structs.WriterOptions(
            c.sizeof(_structs.WriterOptions), text, _arguments.count("size_limit", size_limit), fill
        )
        address = self._handle.call_for_address(
            lib.latentd_writer_open_with, _name(name), c.byref(options)
        )
        writer = Writer(Handle(address, lib.latentd_writer_close, "writer"), self, str(name))
        writer._allow_nonfinite(bool(allow_nonfinite))
        self._adopt(writer)
        return writer

    def fill(
        self,
        name: Path,
        keys: Iterable[KeyLike],
        encode: Encoder,
        *,
        fingerprint: Mapping[str, Any] | None = None,
        stamps: Iterable[Any] | Mapping[Any, Any] | None = None,
        batch_size: int = 1,
        on_error: Literal["raise", "skip"] = "raise",
        retry_failed: bool = False,
        prune: bool = False,
        allow_nonfinite: bool = False,
        size_limit: int | None = None,
        encoding: _encoding.Option = None,
        calibration: Mapping[str, Any] | None = None,
        mesh: Any = None,
        partitioned: bool = False,
        timeout: float = 600.0,
        progress: bool = True,
        layout: Layout | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Encodes the keys that are missing or stale, each on one rank, and gives a committed view
        of all that are listed. Under torch.distributed, all ranks of the mesh must call it.

        Args:
            name: The dataset or location, which is made if need be.
            keys: What it should hold: integers, strings or paths.
            encode: Gets a list of keys, and gives for each a dict of fields, `(fields, meta)`,
                or None to leave it out.
            fingerprint: As for `writer`, but it replaces that of a dataset that never had a sample.
            stamps: For each key, JSON data or bytes that change when its source does.
            batch_size: The most keys in a call of `encode`.
            on_error: "skip" leaves out the keys for which `encode` raises or gives NaN even when
                it gets them alone. The result's `failed` has their errors.
            retry_failed: Tries those of earlier runs again, though their stamps are the same.
            prune: Removes the samples that are not listed.
            allow_nonfinite: Stores NaN and infinity, instead of refusing them.
            size_limit: As for `writer`. The result is then the samples that are kept.
            encoding, calibration: As for `writer`. The default calibration is from keys that lie
                evenly over the sorted list, which the first rank encodes before all others.
            mesh: The ranks that share the work: a `DeviceMesh`, or `Mesh()` for this one alone. By
                default, the whole world.
            partitioned: Each node keeps its own samples, and gets a view of those.
            timeout: Seconds to wait for a rank that makes no progress.
            progress: Show a bar on the first rank.
            layout, storage_options: For a location, as for `copy`.
        """
        options = _fill.Options(
            name=name,
            keys=keys,
            encode=encode,
            fingerprint=fingerprint,
            stamps=stamps,
            batch_size=batch_size,
            on_error=on_error,
            retry_failed=retry_failed,
            prune=prune,
            allow_nonfinite=allow_nonfinite,
            size_limit=size_limit,
            encoding=encoding,
            calibration=calibration,
            mesh=mesh,
            partitioned=partitioned,
            timeout=timeout,
            progress=progress,
            layout=layout,
            storage_options=storage_options,
        )
        return _fill.fill(self, options)

    def capture(
        self,
        name: Path,
        model: Any,
        data: Any,
        *,
        layers: Iterable[int | str] | int | str | None = None,
        hooks: Mapping[str, str] | None = None,
        context: int | None = None,
        tokens: int | None = None,
        concatenate: bool | None = None,
        column: str | None = None,
        batch_tokens: int = 4096,
        preprocessor: Any = None,
        revision: str | None = None,
        dtype: Any = None,
        stored_dtype: Any = None,
        device: Any = None,
        fingerprint: Mapping[str, Any] | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        encoding: _encoding.Option = None,
        mesh: Any = None,
        timeout: float = 600.0,
        progress: bool = True,
        layout: Layout | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Runs a model over the data that the dataset lacks, and stores its activations. Options
        that `fill` has too mean the same, and all ranks of the mesh must call it.

        Args:
            model: A Transformers model's name or folder, or any `torch.nn.Module`.
            data: Texts, conversations or token ids, as a list, a file, a folder or a Hugging Face
                dataset; a folder of images; or batches of the module's inputs.
            layers: Blocks, from 0, whose outputs become "layer_N". "last" is "last_hidden_state".
            hooks: Modules by field, as in {"mlp": "h.6.mlp", "before": "h.6.mlp:input"}.
            context: The most tokens in a sample.
            tokens: Stops after about so many. A later call may ask for more.
            concatenate: Joins texts into full contexts, which is the default for a causal model.
                Otherwise each document is a sample.
            column: The column of the data, if it has none of the usual names.
            batch_tokens: The most tokens in a forward pass.
            preprocessor: The tokenizer or image processor, if not the model's own.
            revision, dtype, device: How a model is loaded by name. By default in its checkpoint's
                dtype, on this rank's GPU if there is one.
            stored_dtype: What activations are cast to.
            fingerprint: More entries for the one that `capture` makes.
        """
        given = {option: value for option, value in locals().items() if option != "self"}
        from latentd._transfer.reporting import need

        need("torch", "capture")
        from latentd._capture import capturing

        return capturing.capture(self, capturing.Options(**given))

    def mock(
        self,
        name: str,
        kind: str | None = None,
        *,
        samples: int = 1024,
        seed: int = 0,
        dtype: Any = None,
        width: int | None = None,
        tokens: int | None = None,
        latent: Iterable[int] | None = None,
        patch: Iterable[int] | None = None,
        packed: int | None = None,
        text_tokens: int | None = None,
    ) -> Dataset:
        """A read-only dataset of seeded values, which takes no time or disk however large it is.

        Args:
            name: Making the same mock under it again does nothing.
            kind: "activations" or "wan". By default, whichever the other arguments are for.
            samples: Their keys count from 0.
            seed: Decides the values.
            dtype: By default bfloat16 for activations, and float32 for Wan.
            width, tokens: "activations" is [tokens, width], by default [1024, 768].
            latent: "video_latents" is [16, *latent], by default with (24, 104, 60).
            patch, packed: What `packs()` takes by default: (1, 2, 2), and 1 sample in each.
            text_tokens: "context_embeddings" is [text_tokens, 4096], by default with 512.
        """
        if kind not in (None, "activations", "wan"):
            raise InvalidError(f'a mock is of "activations" or of "wan", not of {kind!r}')
        for_wan = any(value is not None for value in (latent, patch, packed, text_tokens))
        options = _structs.MockOptions(
            struct_size=c.sizeof(_structs.MockOptions),
            dtype=0 if dtype is None else _dtypes.code_of(dtype, "dtype"),
            seed=_arguments.seed(seed),
            wan=for_wan if kind is None else kind == "wan",
            patch=_arguments.triple("patch", patch),
            latent=_arguments.triple("latent", latent),
            samples=_arguments.count("samples", samples),
            width=_arguments.count("width", width),
            tokens=_arguments.count("tokens", tokens),
            packed=_arguments.count("packed", packed),
            text_tokens=_arguments.count("text_tokens", text_tokens),
        )
        self._handle.call(lib.latentd_mock, _name(name), c.byref(options))
        return self.dataset(name)

    def import_(
        self,
        path: Path,
        name: Path,
        *,
        format: str | None = None,
        fields: Iterable[str] | Mapping[str, str] | None = None,
        squeeze: bool | Iterable[str] = False,
        keep_masked: bool = False,
        encoding: _encoding.Option = None,
        calibration: Mapping[str, Any] | None = None,
        progress: bool = True,
        layout: Layout | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Makes a dataset from an export, another tool's cache, or a folder of tensors. Calling it
        again goes on from where it stopped, and takes in the files that have changed.

        Args:
            format: Such as "files" or "subfolders", if the one that it recognises is not meant.
            fields: The tensors to store: a list, or a dict from their names to new ones.
            squeeze: Drops a first axis of 1, from every tensor that has one or from those listed.
            keep_masked: Also stores the rows that llamascopium's mask leaves out.
            encoding, calibration: As for `writer`, by the fields' new names.
            layout, storage_options: If `name` is a location, as for `copy`.
        """
        from latentd._transfer import import_path

        return import_path(
            self,
            path,
            name,
            format=format,
            fields=fields,
            squeeze=squeeze,
            keep_masked=keep_masked,
            encoding=encoding,
            calibration=calibration,
            progress=progress,
            layout=layout,
            storage_options=storage_options,
        )

    def copy(
        self,
        source: Path | Dataset,
        target: Path,
        *,
        fields: Iterable[str] | None = None,
        keys: Iterable[KeyLike] | None = None,
        encoding: _encoding.Option = None,
        calibration: Mapping[str, Any] | None = None,
        layout: Layout | None = None,
        storage_options: Mapping[str, Any] | None = None,
        progress: bool = True,
    ) -> Dataset:
        """Copies the newest version of a dataset. Calling it again goes on from where it stopped.

        Args:
            source, target: Each is a name or a location, and the source may also be any `Dataset`,
                such as a view or a join. The target is made if need be, and keeps what it has.
            fields, keys: What to copy, by default all.
            encoding, calibration: As for `fill`, and "plain" decodes a field. Fields that are not
                named stay as they are.
            layout: For a new location: "rows" for `rows` loaders, or "samples" for `samples` and
                `packs`. By default the source's, or "rows".
            storage_options: For a bucket, its endpoint and credentials, if not the environment's.
        """
        report = _remote("copying").copy(
            self,
            source,
            target,
            fields=fields,
            keys=keys,
            encoding=encoding,
            calibration=calibration,
            layout=layout,
            storage_options=storage_options,
            progress=progress,
        )
        options = (
            _remote().options_for(self, target, storage_options) if is_location(target) else None
        )
        return self.dataset(target, report["version"], storage_options=options)

    def export(
        self,
        name: str,
        folder: Path,
        *,
        version: int | None = None,
        decode: bool = False,
        progress: bool = True,
    ) -> dict[str, Any]:
        """Writes a version, by default the newest, into a new or empty folder as safetensors, and
        gives their index. Importing that folder gives the same digest.

        `decode` writes encoded fields as plain tensors, for other tools. That changes the digest.
        """
        from latentd._transfer import export

        return export(self, name, folder, version=version, decode=decode, progress=progress)

    def dataset(
        self,
        name: Path,
        version: int | None = None,
        *,
        wait: float | None = None,
        cache_size: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """A committed version, by default the newest. Later commits do not change it.

        Args:
            name: A stored dataset's, or a location: s3://, gs://, az:// or a path with a slash.
            wait: Seconds to wait for a version that has rows, from a producer that is starting.
            cache_size: For a location, the bytes of this node's disk that keep what was fetched.
                By default what it was last given, and at first 0.
            storage_options: For a bucket, its endpoint and credentials, if not the environment's.
        """
        number = _arguments.count("version", version)

        def open_now() -> Dataset:
            if is_location(name):
                opened = _remote().open_location(self, name, number, cache_size, storage_options)
                return cast(Dataset, opened)
            if cache_size is not None or storage_options is not None:
                raise InvalidError(
                    f"cache_size and storage_options are for a location, and {name!r} has no slash"
                )
            return self._open(cast(str, name), number)

        if wait is None:
            return open_now()
        deadline = time.monotonic() + _arguments.seconds("wait", wait)
        while True:
            with suppress(NotFoundError):
                if (dataset := open_now()).num_rows:
                    return dataset
            if time.monotonic() > deadline:
                raise TimedOutError(
                    f"dataset {name!r} has no committed rows after {wait:g} s; start its producer, "
                    "and have it commit"
                )
            time.sleep(0.5 if is_location(name) else 0.05)

    def datasets(self) -> list[str]:
        """The names of the committed datasets in the store that this user may read."""
        return [
            entry["name"]
            for entry in self._report(lib.latentd_list_json)
            if entry.get("version") != 0
            and "remote" not in entry
            and not entry["name"].startswith(STAGING)
        ]

    def remove(
        self, name: Path, *, force: bool = False, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        """Deletes a dataset with all its versions.

        Its loaders and writers must be closed. With `force` they raise `NotFoundError` instead.
        At a location it deletes only latentd's objects, and sees only this node's loaders.
        """
        if is_location(name):
            _remote("managing").remove(self, self._storage(name, storage_options), force)
            return
        remove = lib.latentd_force_remove_dataset if force else lib.latentd_remove_dataset
        self._handle.call(remove, _name(name))

    def rename(self, name: str, new_name: str) -> None:
        """Its loaders and writers must be closed. Saved states load under the new name."""
        if is_location(name) or is_location(new_name):
            raise InvalidError("a location cannot be renamed; `copy` it, and `remove` the old one")
        self._handle.call(lib.latentd_rename_dataset, _name(name), _name(new_name))

    def compact(
        self, name: str, *, drop_old_versions: bool = False, memory: int | None = None
    ) -> dict[str, Any]:
        """Frees the disk of samples that no version needs, and gives what `latentctl compact
        --json` prints. `memory` is the bytes that it may work in."""
        options = _rewriting("compact", [name], memory)
        options.drop_old_versions = bool(drop_old_versions)
        return dict(self._report(lib.latentd_compact, _name(name), c.byref(options)))

    def shuffle(
        self,
        name: str,
        new_name: str,
        *,
        fields: Iterable[str] | None = None,
        seed: int = 0,
        memory: int | None = None,
    ) -> Dataset:
        """Writes a dataset's rows in a random order as a new one, as `latentctl shuffle` does."""
        options, chosen = _rewriting("shuffle", [name, new_name], memory), names("fields", fields)
        options.fields, options.field_count = name_array(chosen), len(chosen)
        options.seed = _arguments.seed(seed)
        self._report(lib.latentd_shuffle, _name(name), _name(new_name), c.byref(options))
        return self.dataset(new_name)

    def share(
        self, name: Path, *, read: Who = (), write: Who = (), revoke: Who = ()
    ) -> dict[str, Any]:
        """Says who may use a dataset of ours, and gives what `latentctl share --json` prints.

        Each argument is one or several of: a user's name or number, "@" and a group's, and
        "everyone". Those who may write may read too. Grants that are not mentioned stay.
        Sharing a location lets others on this node read it through our fetcher, while that runs.
        """
        if is_location(name):
            name = _remote().attachment_of(self, name, None).name
        grants = _arguments.grants(revoke, read, write)
        return dict(self._report(lib.latentd_share, _name(name), grants, len(grants)))

    def set_quota(self, name: str, disk_bytes: int | None) -> dict[str, Any]:
        """Has writes raise `QuotaError` if they would take a dataset of ours beyond this size.

        None lifts the quota. Gives the same report as `share`.
        """
        size = _arguments.count("disk_bytes", disk_bytes)
        return dict(self._report(lib.latentd_set_quota, _name(name), size))

    def status(self) -> dict[str, Any]:
        """What `latentctl status --json` prints."""
        return dict(self._report(lib.latentd_status_json))

    def show(
        self, name: Path, *, storage_options: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """What `latentctl show NAME --json` prints."""
        if is_location(name):
            return dict(_remote().show(self, name, storage_options))
        return dict(self._report(lib.latentd_show_json, _name(name)))

    def release_cursor(
        self, name: Path, cursor: str, *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        """Has a follower's cursor hold nothing any more. The owner may release anybody's."""
        text = _arguments.text("a cursor", cursor)
        if is_location(name):
            _remote().release_cursor(self, name, storage_options, cursor)
        else:
            self._handle.call(lib.latentd_release_cursor, _name(name), text)

    def verify(
        self,
        name: Path,
        *,
        repair: bool = False,
        drop_unreadable: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Checks every stored byte, and gives what `latentctl verify NAME --json` prints.

        `repair` commits a version without the samples that fail their checksum, so that `fill`
        encodes them again. Those in a file that is missing, cut short or unreadable may yet come
        back, and are dropped only with `drop_unreadable`.
        """
        if drop_unreadable and not repair:
            raise InvalidError("drop_unreadable needs repair=True")
        if is_location(name):
            storage = self._storage(name, storage_options)
            return dict(_remote("managing").verify(storage, repair, drop_unreadable))
        mend = lib.latentd_force_repair if drop_unreadable else lib.latentd_repair
        check = mend if repair else lib.latentd_verify_json
        return dict(self._report(check, _name(name)))

    def gc(
        self,
        location: Path,
        *,
        grace: float = GRACE_SECONDS,
        storage_options: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Deletes a location's objects that no kept version needs, and gives what `latentctl gc
        --json` prints. It spares unpublished uploads that began in the last `grace` seconds."""
        if not is_location(location):
            raise InvalidError(
                f"gc is for a location, and {location!r} has no slash; `latentctl compact` frees a "
                "stored dataset's disk"
            )
        return dict(_remote("managing").gc(self._storage(location, storage_options), grace))

    def close(self) -> None:
        """Closes the connection with its loaders and writers. Batches stay valid."""
        with ExitStack() as closing:
            closing.callback(self._handle.close)
            for child in list(self._children.values()):
                closing.callback(child.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        place = self._store or self._socket or os.environ.get("LATENTD_SOCKET")
        start = f"<latentd.Cache {f'at {place!r}' if place else 'of the system service'}"
        return f"{start}{', closed' * self._handle.closed}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self._socket, self._store, self._timeout, self._memory)

    def _storage(self, location: Path, given: Mapping[str, Any] | None) -> Any:
        options = _remote().options_for(self, location, given)
        return _remote("storage").Storage(location, options, self._timeout)

    def _open(self, name: str, version: int) -> Dataset:
        address = self._handle.call_for_address(lib.latentd_dataset_open, _name(name), version)
        return self._dataset_at(address)

    def _dataset_at(self, address: int) -> Dataset:
        handle = Handle(address, lib.latentd_dataset_close, "cache of this dataset")
        info = lib.latentd_dataset_describe(address).contents
        if info.is_join:
            dataset: Dataset = Join(handle, self)
        elif attachment := self._attachments.get(info.name.decode()):
            dataset = _remote().RemoteDataset(handle, self, attachment)
        else:
            dataset = Dataset(handle, self)
        self._adopt(dataset._handle)
        return dataset

    def _dataset_with(self, name: str, digest: str) -> Dataset:
        address = self._handle.call_for_address(
            lib.latentd_dataset_find, _name(name), _arguments.text("a digest", digest)
        )
        return self._dataset_at(address)

    def _adopt(self, child: _Closable) -> None:
        self._children[id(child)] = child

    def _report(self, function: Any, *arguments: Any) -> Any:
        with self._handle.shared() as client:
            return json.loads(_library.call_for_text(function, client, *arguments))


def _remote(module: str = "dataset") -> Any:
    """Locations need the package's extra `remote`, so their code is imported on demand."""
    try:
        return importlib.import_module(f"latentd._remote.{module}")
    except ModuleNotFoundError as error:
        raise UsageError(f"this needs {error.name}: pip install 'latentd[remote]'") from None


def _rewriting(verb: str, datasets: list[str], memory: int | None) -> _structs.RewriteOptions:
    if any(map(is_location, datasets)):
        raise InvalidError(
            f"{verb} is for stored datasets; a location is written interleaved, and `gc` frees it"
        )
    size = c.sizeof(_structs.RewriteOptions)
    return _structs.RewriteOptions(size, memory=_arguments.count("memory, in bytes,", memory))


def _name(name: Path) -> bytes:
    return _arguments.text("a dataset's name", name)


def connect(
    socket: Path | None = None,
    *,
    store: Path | None = None,
    memory: int | None = None,
    timeout: float = 60.0,
) -> Cache:
    """Connects to a daemon: by default the one at $LATENTD_SOCKET, else the system service.

    With `store`, joins that folder's daemon or starts a private one, which exits when idle.
    `memory` is the budget, in bytes, of one that it starts. `timeout` is how many seconds any call
    waits for a daemon that has gone away.
    """
    cache = Cache(socket, store, timeout, memory)
    if memory and (budget := cache.status()["memory"]["budget_bytes"]) != memory:
        warn(
            f"the daemon of this store runs already, with a budget of {budget} bytes and not "
            f"{memory}; it exits once all its clients have closed, and the next has the new one",
            RuntimeWarning,
        )
    return cache
