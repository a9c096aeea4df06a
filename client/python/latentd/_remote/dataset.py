"""Opening a location, and how its dataset differs from a stored one."""

from __future__ import annotations

import multiprocessing.context
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from latentd._dataset import Dataset
from latentd._errors import AccessError, DataWarning, InvalidError, NotFoundError
from latentd._ffi._arguments import Key
from latentd._ffi._handle import Handle
from latentd._ffi._library import lib
from latentd._remote import credentials, cursors, omissions
from latentd._remote.attach import Attachment, Origin, attach
from latentd._remote.following import Follower
from latentd._remote.storage import Storage, normalize
from latentd._source import Source

if TYPE_CHECKING:
    from latentd._cache import Cache, Path
    from latentd._loader._request import Request


class RemoteDataset(Dataset):
    def __init__(self, handle: Handle, cache: Cache, attachment: Attachment) -> None:
        super().__init__(handle, cache)
        self._attachment = attachment
        self._is_newest = False
        """It was opened without a version, so other ranks may have got another."""
        self.name = attachment.origin.location
        self.size_limit = attachment.origin.size_limit or None

    @property
    def failed(self) -> dict[Key, str]:
        return omissions.failed(omissions.read(self._attachment.storage))

    def __reduce__(self) -> tuple[Any, ...]:
        """Secrets go only to a process that is being started, since other pickles get saved."""
        options = self._attachment.options
        if multiprocessing.context.get_spawning_popen() is None:
            options = credentials.public(options)
        version = None if self._is_view else self.version
        return _reopen, (self._cache, self._attachment.origin, options, version, self.digest)

    def _kept(self) -> Dataset:
        """Under a size limit, the samples of the newest version that have not been deleted."""
        if not self.size_limit or self._is_view:
            return self
        manifest = self._attachment.refresh()
        newest = self._cache._open(self._local_name, manifest.version)
        if not (dropped := self._attachment.dropped_version(manifest)):
            return newest
        gone = set(self._cache._open(self._local_name, dropped).keys())
        return newest.select(key for key in newest.keys() if key not in gone)

    def _for_loader(self, request: Request, partitioned: bool) -> Source:
        if partitioned:
            raise InvalidError(
                f"every node reads its own share of {self.name} anyway; leave out partitioned=True"
            )
        if self.size_limit and not request.follows and not self._attachment.refresh().finished:
            raise InvalidError(
                f"{self.name} has a size limit, so its samples may be deleted under a loader; read "
                "it with rows(follow=True), or after a writer's finish()"
            )
        self._attachment.hold_fetcher()
        return self if request.follows else self._kept()

    def _cost_warning(self, request: Request) -> str | None:
        layout = self._attachment.origin.layout
        if layout == "rows" and (request.KIND != "rows" or not request.shuffle):
            way = "rows(shuffle=False)" if request.KIND == "rows" else f"{request.KIND}()"
            return (
                f'{self.name} has layout="rows", which scatters each sample for shuffled rows, so '
                f'{way} needs many more and smaller requests; a copy with layout="samples" suits it'
            )
        if layout == "samples" and request.KIND == "rows" and request.shuffle:
            return (
                f'{self.name} has layout="samples", which keeps samples whole, so a batch of '
                'rows() comes from far fewer samples; a copy with layout="rows" mixes them well'
            )
        return _shared_lanes(self.name, request.window) if request.KIND == "rows" else None

    def _newest_versions(self) -> list[int | None]:
        return [self.version if self._is_newest else None]

    def _at_versions(self, versions: list[int | None]) -> Source:
        if versions[0] in (None, self.version):
            return self
        warnings.warn(
            f"a version of {self.name} was published while the ranks opened it, so this loader "
            f"serves version {versions[0]} as the others do, and not {self.version}; its "
            "`sample_ids` index loader.dataset.keys()",
            DataWarning,
            stacklevel=6,
        )
        return self._cache._open(self._local_name, versions[0] or 0)

    def _follower(self, request: Request) -> Follower:
        return Follower(self._attachment, request)


def _shared_lanes(location: str, window: int) -> str | None:
    """A node reads whole lanes. There is one for each 64 MiB of the window, and at least 64."""
    ranks, here = (os.environ.get(name, "") for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    nodes = int(ranks) // max(int(here), 1) if ranks.isdecimal() and here.isdecimal() else 1
    gibs = min(1 << (nodes - 1).bit_length(), 1024) // 16
    if nodes <= 64 or window >= gibs << 30:
        return None
    return (
        f"with this window, several of the {nodes} nodes fetch the same bytes of {location}; pass "
        f"window={gibs} << 30 or more, of which each node holds only its share"
    )


def _reopen(
    cache: Cache, origin: Origin, options: Mapping[str, Any], version: int | None, digest: str
) -> Dataset:
    """On a node that has the version already, this needs no request and no credentials."""

    def find() -> Dataset:
        if (
            version is not None
            and (found := cache._open(attachment.name, version)).digest == digest
        ):
            return found
        return cache._dataset_with(attachment.name, digest)

    attachment = Attachment.of(cache, origin, options)
    try:
        dataset = find()
    except NotFoundError:
        attachment.refresh()
        dataset = find()
    attachment.hold_fetcher()
    return dataset


def _shared_with_us(cache: Cache, location: str) -> dict[str, Any] | None:
    found = [
        entry
        for entry in cache._report(lib.latentd_list_json)
        if (entry.get("remote") or {}).get("location") == location
        and entry["owner"] != os.geteuid()
        and entry["shared"]
    ]
    return max(found, key=lambda entry: entry["committed_at"], default=None)


def open_location(
    cache: Cache,
    location: Path,
    version: int,
    cache_size: int | None,
    options: Mapping[str, Any] | None,
) -> Dataset:
    try:
        name = attach(cache, location, options_for(cache, location, options), cache_size=cache_size)
    except AccessError:
        if (shared := _shared_with_us(cache, normalize(location))) is None:
            raise
        warnings.warn(
            f"{normalize(location)} refuses this user, so this is what user {shared['owner']} has "
            "opened of it on this node and shared",
            DataWarning,
            stacklevel=3,
        )
        dataset = cache._open(shared["name"], version)
        dataset.name = normalize(location)
        return dataset
    attachment = cache._attachments[name]
    newest = attachment._manifest.version if attachment._manifest else 0
    if not newest or version > newest:
        has = f"has versions 1 to {newest}, and no {version}" if newest else "has no version yet"
        raise NotFoundError(f"{attachment.origin.location} {has}; a writer's commit() makes one")
    dataset = cache._open(name, version or newest)
    assert isinstance(dataset, RemoteDataset)
    dataset._is_newest = not version
    return dataset


def attachment_of(cache: Cache, location: Path, options: Mapping[str, Any] | None) -> Attachment:
    options = options_for(cache, location, options)
    return cache._attachments[attach(cache, location, options, fetcher=False)]


def show(cache: Cache, location: Path, options: Mapping[str, Any] | None) -> dict[str, Any]:
    attachment = attachment_of(cache, location, options)
    manifest, report = attachment.refresh(), cache.show(attachment.name)
    dropped = attachment.dropped_version(manifest)
    return (
        report
        | omissions.report(attachment.storage)
        | {
            "name": attachment.origin.location,
            "local_name": attachment.name,
            "layout": manifest.layout,
            "parts": manifest.part_count,
            "finished": bool(manifest.finished),
            "size_limit_bytes": manifest.size_limit or None,
            "dropped_samples": len(cache._open(attachment.name, dropped)) if dropped else 0,
            "cursors": cursors.report(attachment.storage) if manifest.size_limit else [],
        }
    )


def options_for(cache: Cache, location: Path, given: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """Those given, or else those with which this cache has opened the location."""
    if given is not None:
        return given
    opened = (a for a in cache._attachments.values() if a.origin.location == normalize(location))
    written_with = cache._written_with.get(normalize(location), {})
    return next((attachment.options for attachment in opened), written_with)


def remember_options(cache: Cache, location: Path, given: Mapping[str, Any] | None) -> None:
    if given is not None:
        cache._written_with[normalize(location)] = given


def release_cursor(
    cache: Cache, location: Path, options: Mapping[str, Any] | None, name: str
) -> None:
    cursors.release(Storage(location, options_for(cache, location, options), cache._timeout), name)
