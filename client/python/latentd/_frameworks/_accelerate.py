"""What Accelerate's `prepare` makes of a `DataLoader`, for a loader that stays itself.

A prepared one moves its batches to the device, and tells Accelerate's `GradientState` which batch
is the last and how much of it is padding. Accelerate takes the epoch's last optimizer step and
trims gathered metrics by those.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from accelerate.state import GradientState  # type: ignore[import-untyped, unused-ignore]
from accelerate.utils import send_to_device  # type: ignore[import-untyped, unused-ignore]

from latentd._batch import Batch, Pack
from latentd._errors import UsageError
from latentd._frameworks import _callers

if TYPE_CHECKING:
    from latentd._loader._torch_loader import TorchLoader


def check_mesh(loader: TorchLoader, accelerator: Any) -> None:
    config = getattr(accelerator, "parallelism_config", None)
    if config is None:
        return
    peers = config.tp_size * config.cp_size
    slices = accelerator.num_processes // peers
    if loader.mesh.data[1] > slices or (config.cp_size > 1 and loader.mesh.context[1] > 1):
        axes = ', mesh_axes={"cp": "replica"}' if config.cp_size > 1 else ""
        raise UsageError(
            f"Accelerate needs the same whole batches on each group of {peers} tensor- or "
            "context-parallel ranks, and this loader gives them different ones. Make it with "
            f"mesh=accelerator.torch_device_mesh{axes}"
        )


class Preparation:
    """A loader's tie to an `Accelerator`."""

    def __init__(self, accelerator: Any, device_placement: bool | None) -> None:
        placed = accelerator.device_placement if device_placement is None else device_placement
        # A tensor's device is "cuda:0" where Accelerate's may be "cuda".
        self.device = torch.empty(0, device=accelerator.device).device if placed else None
        self.non_blocking = accelerator.non_blocking
        self.is_serving = False
        self.ahead: Batch | None = None
        """A follower's batch that was taken to learn that the one before it is not the last."""
        self.trained: int | None = None
        """The batches that the user has taken, while the stream is further than that."""

    def serve(self, loader: TorchLoader, batches: Iterator[Batch]) -> Iterator[Batch]:
        progress = _Progress(loader, self, batches)
        GradientState()._add_dataloader(progress)
        self.is_serving = True
        try:
            while True:
                batch, self.ahead, self.trained = self.ahead, None, None
                if batch is None and (batch := next(batches, None)) is None:
                    return
                if self.device is not None and any(map(self._is_elsewhere, batch.values())):
                    batch = send_to_device(batch, self.device, non_blocking=self.non_blocking)
                progress.batch = batch
                yield batch
        finally:
            self.is_serving = False
            if progress in GradientState().dataloader_references:
                GradientState()._remove_dataloader(progress)

    def _is_elsewhere(self, value: Any) -> bool:
        return bool(getattr(value, "device", self.device) != self.device)


class _Progress:
    """One pass, as `GradientState` asks about it."""

    batch: Batch

    def __init__(
        self, loader: TorchLoader, preparation: Preparation, batches: Iterator[Batch]
    ) -> None:
        self._preparation, self._batches = preparation, batches
        self._length = None if loader._stream.request.follows else len(loader)
        self._size = loader.global_batch_size
        self._pads = not loader.drop_last

    @property
    def remainder(self) -> int:
        """The real rows or samples of all ranks' batches, or 0 if nothing is to be cut off.

        Packs differ in size, so no one count says what to cut from whatever was gathered of them.
        """
        if not self._pads or isinstance(self.batch, Pack):
            return 0
        return self.batch.global_valid % self._size

    @property
    def end_of_dataloader(self) -> bool:
        # Accelerate trims only at the end, but each bucket has a padded batch of its own.
        if self.remainder and _callers.find(
            "accelerate.accelerator", "Accelerator.gather_for_metrics"
        ):
            return True
        if self._length is not None:
            return self.batch.step + 1 == self._length
        preparation = self._preparation
        if preparation.trained is None:
            preparation.ahead = next(self._batches, None)
            preparation.trained = self.batch.step + 1
        return preparation.ahead is None
