"""What the ranks of a loader or a fill must have in common."""

from collections import defaultdict
from typing import Any

from latentd._dist._rendezvous import Notes, name_ranks
from latentd._errors import ConflictError

_ADVICE = {
    "order": "That is the version of the shuffle; install the same latentd on every node",
    "data_size": "That is the number of data-parallel ranks; give every rank the same mesh",
    "digest": "Give every node the same samples, or pass partitioned=True if each holds its own",
    "bucket_sizes": "Those are the buckets' global batches; give every rank the same function",
    "shapes": "Give every rank the fields, `pad`, `by` and `patch` that decide buckets and lengths",
}


def require_equal(notes: Notes, names: list[str], advice: str | None = None) -> None:
    """Raises with the ranks and values of each name that differs between the notes."""
    differences = []
    for name in names:
        holders = grouped(notes, name)
        if len(holders) > 1:
            values = [f"{value} on {name_ranks(list(group))}" for value, group in holders.items()]
            differences.append((name, f"{name} is {' but '.join(values[:8])}"))
    if differences:
        advice = advice or _ADVICE.get(
            differences[0][0], "Make the loader with the same settings on every rank"
        )
        raise ConflictError(
            f"the ranks disagree: {'; '.join(text for _, text in differences)}. {advice}"
        )


def require_equal_if_given(notes: Notes, names: list[str]) -> None:
    require_equal({rank: dict.fromkeys(names) | note for rank, note in notes.items()}, names)


def grouped(notes: Notes, name: str) -> dict[Any, Notes]:
    groups: dict[Any, Notes] = defaultdict(dict)
    for rank, note in notes.items():
        groups[repr(note[name])][rank] = note
    return groups


def require_same_output(notes: Notes) -> None:
    """Pipeline stages may want different fields, but the ranks that split one batch may not."""
    for group in grouped(notes, "replica").values():
        require_equal(group, ["fields", "combine"])
    for group in grouped(notes, "reader").values():
        if next(iter(group.values()))["broadcast"]:
            require_equal(
                group,
                ["fields", "order of fields", "combine"],
                'Ranks that share a reader under replicas="broadcast" need the same fields',
            )
