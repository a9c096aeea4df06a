"""An import's `fields` and `squeeze`: which tensors it stores, under which names and shapes."""

from collections.abc import Iterable, Mapping
from typing import Any

from latentd._errors import InvalidError
from latentd._transfer.reporting import OPTIONS, LeftOut
from latentd._transfer.source import Samples, Unreadable

Fields = str | Iterable[str] | Mapping[str, str] | None
Squeeze = bool | str | Iterable[str]


def _names(option: str, given: Any) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) and name for name in names):
        raise InvalidError(f"{OPTIONS[option]} must hold names of fields, not {names!r}")
    return names


def _is_within(name: str, group: str) -> bool:
    return name == group or name.startswith(f"{group}.")


def _squeezed(name: str, tensors: Any, required: bool) -> Any:
    # The blank that stands for a missing tensor has a length of 0 on every axis.
    def one(tensor: Any) -> Any:
        if tensor.shape[:1] == (1,) or (required and tensor.shape and not any(tensor.shape)):
            return tensor.reshape(tensor.shape[1:]) if tensor.ndim > 1 or tensor.size else tensor
        if required:
            raise ValueError(
                f"{OPTIONS['squeeze']} names {name!r}, but its shape {tensor.shape} does not "
                "start with 1"
            )
        return tensor

    return [one(tensor) for tensor in tensors]


class Selection:
    def __init__(self, fields: Fields, squeeze: Squeeze) -> None:
        self._renames: dict[str, str] = {}
        if fields is not None:
            old = _names("fields", fields)
            new = _names("fields", fields.values()) if isinstance(fields, Mapping) else old
            self._renames = dict(zip(old, new, strict=True))
            if not old:
                raise InvalidError("`fields` is empty; name a field, or pass None for all of them")
        self._squeeze = (
            squeeze if isinstance(squeeze, bool) else sorted(set(_names("squeeze", squeeze)))
        )
        entries = {"fields": self._renames, "squeeze": self._squeeze}
        self.fingerprint = {name: value for name, value in entries.items() if value}
        """Keeps a resumed import from mixing two choices."""

    def apply(self, samples: Samples, left_out: LeftOut) -> Samples:
        fields = self._chosen(samples, left_out) if self._renames else samples.fields
        for name, value in fields.items():
            if isinstance(value, Unreadable):
                entry = "" if repr(name) in value.cause else f"entry {name!r}: "
                raise ValueError(
                    f"{entry}{value.cause}. To import the other tensors, name them in "
                    f"{OPTIONS['fields']}, for a new dataset"
                )
        if not self.fingerprint:
            return samples
        if self._squeeze:
            required = [] if self._squeeze is True else self._squeeze
            if lacking := [name for name in required if name not in fields]:
                raise ValueError(
                    f"{OPTIONS['squeeze']} names {lacking[0]!r}, but the fields are {list(fields)}"
                )
            fields = fields | {
                name: _squeezed(name, fields[name], bool(required)) for name in required or fields
            }
        return Samples(fields, samples.metas, samples.mask)

    def _chosen(self, samples: Samples, left_out: LeftOut) -> dict[str, Any]:
        chosen: dict[str, Any] = {}
        unused = dict(samples.fields)
        for old, new in self._renames.items():
            found = {
                name: value
                for name, value in samples.fields.items()
                if _is_within(name, old)
                or (isinstance(value, Unreadable) and _is_within(old, name))
            }
            if not found:
                raise ValueError(
                    f"{OPTIONS['fields']} names {old!r}, but its tensors are {list(samples.fields)}"
                    "; other values are kept as meta without being named"
                )
            for name, value in found.items():
                if chosen.setdefault(new + name[len(old) :], value) is not value:
                    raise ValueError(f"{OPTIONS['fields']} gives two tensors the name {new!r}")
                unused.pop(name, None)
        left_out.add_once(f"entries that {OPTIONS['fields']} does not name", unused)
        return chosen
