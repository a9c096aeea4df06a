"""The progress bar."""

from typing import Any


def bar(label: str, total: int, unit: str, shown: bool, initial: int = 0) -> Any:
    from tqdm.auto import tqdm

    return tqdm(
        desc=label, total=total, initial=initial, unit=unit, unit_scale=True, disable=not shown
    )
