"""Opens each rank's stream in agreement with the others, for both placements of the data."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from latentd._dist import _agreement
from latentd._dist._rendezvous import Notes, name_ranks
from latentd._errors import ConflictError, InvalidError, NotFoundError
from latentd._loader._request import Request
from latentd._loader._rows import RowsRequest
from latentd._loader._stream import State, Stream
from latentd._mesh import Place

if TYPE_CHECKING:
    from latentd._source import Source

Meet = Callable[[Callable[[], Any], Callable[[Notes], Any]], Any]
"""Takes `prepare` and `decide`, as `_rendezvous.meet` does."""


def _local_names(request: Request) -> list[str]:
    """What a partition's own state has that the others' do not share."""
    names = ["digest", "keys", request.SHAPES, "eligible", request.SIZE]
    return [*names, "dropped"] if request.KIND == "packs" else names


def _holds(dataset: Source, digest: str) -> bool:
    try:
        dataset._cache._dataset_with(dataset._local_name, digest)
    except (NotFoundError, InvalidError):
        return False
    return True


@dataclasses.dataclass
class Partitions:
    """Every partition's share of the state, so that the whole state is the same on every rank."""

    own: list[State]
    saved: list[State]
    """Those of the last state that was loaded."""
    names: list[str]
    size: str
    """The name of a step's size."""

    def __setstate__(self, state: State) -> None:
        """A loader that an earlier release pickled has one list, `shares`."""
        vars(self).update(dict.fromkeys(("own", "saved"), state.pop("shares", None)) | state)

    def total(self, name: str, *, switched: bool = False) -> int:
        return sum(share[name] for share in (self.own if switched else self.saved))

    def count_changed(self) -> int:
        """The partitions whose data is not the loaded state's."""
        return len({s["digest"] for s in self.own} - {s["digest"] for s in self.saved})

    def widen(self, local: State, *, switched: bool) -> State:
        # As one string, because torch.distributed.checkpoint needs the same keys in every state.
        shares = json.dumps(
            [
                [share[name] for name in self.names]
                for share in (self.own if switched else self.saved)
            ],
            separators=(",", ":"),
        )
        common = {name: value for name, value in local.items() if name not in (*self.names, "join")}
        return common | {self.size: self.total(self.size, switched=switched), "partitions": shares}

    def load(self, stream: Stream, state: Mapping[str, Any]) -> None:
        try:
            shares = [
                dict(zip(self.names, share, strict=True))
                for share in json.loads(state["partitions"])
            ]
        except (KeyError, TypeError, ValueError):
            raise ConflictError(
                "the state was not saved by a loader with partitioned=True"
            ) from None
        if len(shares) != len(self.own):
            raise ConflictError(
                f"the state has {len(shares)} partitions and this loader has "
                f"{len(self.own)}; resume on the same nodes"
            )
        # If this node has none of them, the library gives the reason.
        ours = [share for share in shares if share["digest"] == stream.own_dataset.digest]
        share = next(
            iter(ours or (s for s in shares if _holds(stream.own_dataset, s["digest"]))), shares[0]
        )
        stream.load({**state, **share})
        self.saved = shares


class StreamOpener:
    """The steps of making a loader. Any of them may fail on one rank, and then fails on all."""

    def __init__(self, dataset: Source, ranks: list[int], meet: Meet, partitioned: bool) -> None:
        self.dataset = dataset
        self.ranks = ranks
        self._meet = meet
        self.partitioned = partitioned
        self.stream: Stream | None = None
        self.partitions: Partitions | None = None

    def run(
        self, check: Callable[[], tuple[Request, Place]], finish: Callable[[Stream], None]
    ) -> Stream:
        """`check` reads the arguments, and `finish` does the rest of a rank's own work."""
        try:
            layout = self._meet(lambda: self._begin(*check(), finish), self._decide)
            if agreed := layout and layout.get("agreed"):
                self._meet(lambda: self._open_agreed(agreed, finish), self._compare)
            if self.partitioned:
                shares = self._meet(lambda: self._open_share(layout), self._match_steps)
                steps = min(share["steps"] for share in shares)
                shares = self._meet(lambda: self._open_limited(steps, finish), self._match_steps)
                self.partitions = Partitions(
                    shares, shares, _local_names(self.request), self.request.SIZE
                )
            if self.stream is not None and self.stream.follower is not None:
                self.stream.follower.confirm()
        except BaseException:
            if self.stream is not None:
                self.stream.close()
            raise
        assert self.stream is not None
        return self.stream

    def _open(self, **changes: Any) -> Stream:
        if self.stream is not None:
            self.stream.close()
        self.request: Request = dataclasses.replace(self.request, **changes)
        self.stream = Stream(self.dataset, self.request)
        if self.stream.follower is not None:
            self.stream.follower.start(self.stream)
        return self.stream

    def _begin(self, request: Request, place: Place, finish: Callable[[Stream], None]) -> State:
        rank, size = place.mesh.data
        self.request = request.placed(place.mesh)
        self.dataset = self.dataset._for_loader(self.request, self.partitioned)
        self.note = {
            "kind": request.KIND,
            "partitioned": self.partitioned,
            "on_new_data": request.on_new_data,
            "data_rank": rank,
            "data_size": size,
            "replica": place.replica,
            "reader": None if place.replicas is None else place.replicas.reader,
            "broadcast": place.replicas is not None,
            "newest": self.dataset._newest_versions(),
        }
        if self.partitioned:
            return self.note | self._describe_partition(self.request, size)
        stream = self._open()
        finish(stream)
        return self._note_of(stream)

    def _open_agreed(self, agreed: State, finish: Callable[[Stream], None]) -> State:
        first, self.stream = self.stream, None
        assert first is not None
        try:
            if isinstance(self.request, RowsRequest) and self.request.following is not None:
                # The first stream's cursor holds its samples until the second has taken it over.
                assert first.follower is not None
                first.follower.confirm()
                self.request.following.first_sample = agreed["start"]
            else:
                first.close()
                self.dataset = self.dataset._at_versions(agreed["versions"])
            stream = self._open()
        finally:
            first.close()
        finish(stream)
        return self._note_of(stream)

    def _note_of(self, stream: Stream) -> State:
        fields = {
            "fields": stream.fields(),
            "order of fields": stream.request.fields,
            "combine": stream.request.combine,
            "block": stream.request.block,
        }
        return self.note | stream.save() | fields | {"dropped": stream.info().dropped}

    def _describe_partition(self, request: Request, size: int) -> State:
        if size > 1 and not self.ranks:
            raise InvalidError(
                "partitioned=True needs torch.distributed to agree on the steps; pass a "
                "DeviceMesh, or no mesh"
            )
        if not request.drop_last:
            raise InvalidError(
                "partitioned=True leaves data out to keep the ranks in step, so it "
                "needs drop_last=True"
            )
        total = request.step_size()
        if total % size:
            self._open()  # The library refuses this, with the sizes that work.
        settings = {name: getattr(request, name) for name in request.SETTINGS}
        return settings | {request.SIZE: total, "digest": self.dataset.digest}

    def _decide(self, notes: Notes) -> Any:
        """Ranks that open a location one after another may find it changed. They then take the
        oldest version of any, or as followers the latest first sample."""
        _agreement.require_equal(notes, ["kind", "partitioned", "broadcast", "on_new_data"])
        if self.stream is not None and self.stream.follower is not None:
            if len(starts := {note["start"] for note in notes.values()}) > 1:
                return {"agreed": {"start": max(starts)}}
        elif not self.request.follows and len({len(n["newest"]) for n in notes.values()}) == 1:
            found = [set(each) for each in zip(*(n["newest"] for n in notes.values()), strict=True)]
            versions = [None if None in each or len(each) == 1 else min(each) for each in found]
            if any(versions):
                return {"agreed": {"versions": versions}}
        return self._compare(notes)

    def _compare(self, notes: Notes) -> Any:
        settings = ["data_size", self.request.SIZE, *self.request.SETTINGS]
        _agreement.require_equal_if_given(notes, ["weights", "repeats"])
        if self.request.follows:
            _agreement.require_equal(
                notes, ["digest", "start"], "Follow one location, or one stored dataset on one node"
            )
        if not self.partitioned:
            _agreement.require_equal(
                notes, ["digest", "keys", self.request.SHAPES, "order", *settings]
            )
            _agreement.require_equal_if_given(notes, ["bucket_sizes"])
            _agreement.require_same_output(notes)
            return None
        _agreement.require_equal(notes, settings)
        for group in _agreement.grouped(notes, "data_rank").values():
            if len({note["digest"] for note in group.values()}) > 1:
                raise ConflictError(
                    f"{name_ranks(list(group))} must get the same rows but hold different "
                    "partitions; with partitioned=True, only data axes may cross nodes"
                )
        # Ranks that hold the same samples form a partition, whichever machines they are on.
        return {
            next(iter(group.values()))["digest"]: sorted(
                {note["data_rank"] for note in group.values()}
            )
            for group in _agreement.grouped(notes, "digest").values()
        }

    def _open_share(self, layout: dict[str, list[int]]) -> State:
        ours, request = layout[self.dataset.digest], self.request
        per_rank = request.step_size() // request.data_size
        stream = self._open(
            batch_size=per_rank,
            global_batch_size=0,
            data_rank=ours.index(request.data_rank),
            data_size=len(ours),
        )
        return self._note_of(stream)

    def _open_limited(self, steps: int, finish: Callable[[Stream], None]) -> State:
        stream = self._open(max_steps=steps)
        finish(stream)
        return self._note_of(stream)

    def _match_steps(self, notes: Notes) -> list[State]:
        request = self.request
        _agreement.require_equal(
            notes, ["ignore", "order"] if request.KIND == "rows" else ["order"]
        )
        _agreement.require_same_output(notes)
        shares = []
        for group in _agreement.grouped(notes, "digest").values():
            _agreement.require_equal(group, ["keys", request.SHAPES])
            first = next(iter(group.values()))
            shares.append({name: first[name] for name in [*_local_names(request), "steps"]})
        return shares
