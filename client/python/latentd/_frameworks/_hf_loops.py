"""What Transformers' training and evaluation loops iterate over in place of a `DataLoader`.

They are no `DataLoader`s, so Accelerate neither shards them again nor reads ahead of them.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply  # type: ignore[import-untyped]

from latentd._frameworks._hf_inputs import Collator, Parallelism, drop_repeats
from latentd._loader._loader import Loader


class Batches:
    def __init__(self, loader: Loader, collator: Collator) -> None:
        self.loader = loader
        self.follows = loader.stats()["steps"] is None
        self._collator = collator

    def __getattr__(self, name: str) -> Any:
        """Callbacks find the loader's attributes here, but for those by which the Trainer would
        count or move it."""
        if name in ("loader", "dataset", "sampler", "batch_sampler", "set_epoch"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)


class TrainingBatches(Batches):
    """The batches from a position on. Only the Trainer's progress moves that position, so reading
    ahead for accumulation, or looking at a batch, changes nothing."""

    def __init__(self, loader: Loader, collator: Collator) -> None:
        super().__init__(loader, collator)
        self.epoch, self.first = loader.epoch, loader.step
        self.started = False
        self.has_steps_left = True
        self.length = self.later_length = 0
        """Of this epoch and of those after it, which a resumed loader may serve from new data."""
        if not self.follows:
            self.length = len(loader)
            loader.set_epoch(self.epoch + 1)
            self.later_length = len(loader)
            self._go_back()
            if self.first == self.length:
                self.end_epoch()

    def __len__(self) -> int:
        if self.follows:
            return len(self.loader)
        # The Trainer asks before it starts, to plan its epochs, and then for each epoch.
        if not self.started:
            return self.later_length
        # 4.46 carries an epoch's last batches over, unless it takes the epoch to be short.
        return self.length - (0 if transformers.__version__.startswith("4.46.") else self.first)

    def __iter__(self) -> Iterator[Any]:
        if not self.has_steps_left:
            return
        self._go_back()
        is_empty = True
        for batch in self.loader:
            is_empty = False
            yield self._collator(batch)
        # A follower learns only now that it was saved at its end. The Trainer would stop.
        if is_empty and self.first:
            self.end_epoch()
            yield from self

    def end_epoch(self) -> None:
        self.epoch, self.first, self.length = self.epoch + 1, 0, self.later_length

    def _go_back(self) -> None:
        if self.loader.epoch != self.epoch:
            self.loader.set_epoch(self.epoch)
        self.loader.seek(self.first)


class _ResumedStep(int):
    """A checkpoint's `global_step`, while the Trainer works out where to go on.

    It divides that by an epoch's steps, for the epoch to start in and the batches to skip. That is
    wrong after a change of accumulation, and there is no hook for it in most releases. Nothing
    must be skipped, and the epochs that it then counts must be enough for the steps that are left.
    """

    epoch: int
    left_in_epoch: int

    def __floordiv__(self, steps_in_epoch: int) -> int:
        return min(self.epoch, (int(self) + self.left_in_epoch) // steps_in_epoch - 1)

    def __mod__(self, steps_in_epoch: int) -> int:
        return 0


class LatentdPosition(transformers.TrainerCallback):
    """Follows one call of `train`, and knows the loader's state at its last optimizer step."""

    def __init__(
        self, batches: TrainingBatches, args: Any, saved: Mapping[str, Any], slices: int
    ) -> None:
        """The Trainer trains on each batch in `slices` parts."""
        self.batches = batches
        self._slices = slices
        self._accumulation: int = args.gradient_accumulation_steps
        self._max_steps = args.max_steps
        self._trained = 0
        self._state = batches.loader.state_dict()
        # Counted in the loader's steps, which are the same on any number of ranks.
        packs = batches.loader.accumulation_steps
        self._pace = {
            "accumulation": self._accumulation // packs,
            "epoch_length": batches.later_length // packs,
        }
        self._has_changed = bool(saved) and saved.get("pace") != self._pace
        """Whether the steps so far were counted at another pace."""

    def saved(self) -> dict[str, Any]:
        """What a checkpoint keeps, in the form of a callback's state."""
        pace = None if self._has_changed else self._pace
        return {"args": {}, "attributes": {}, "loader": self._state, "pace": pace}

    def steps_for(self, batches: int) -> int:
        return math.ceil(batches * self._slices / self._accumulation)

    def steps_left_in_epoch(self) -> int:
        return self.steps_for(self.batches.length - self.batches.first)

    def max_steps(self, global_step: int, epochs: float) -> int:
        """With other accumulation or more data, the epochs that are left end at another step."""
        batches = self.batches
        if self._max_steps > 0 or not self._has_changed or batches.follows:
            return int(self._max_steps)
        later = math.ceil((epochs - batches.epoch - 1) * self.steps_for(batches.later_length))
        return global_step + max(self.steps_left_in_epoch() + later, 0)

    def resumed_step(self, global_step: int) -> int:
        step, batches = _ResumedStep(global_step), self.batches
        # Without a length, the Trainer takes an epoch to have all of its steps.
        step.epoch, step.left_in_epoch = (
            (0, self._max_steps) if batches.follows else (batches.epoch, self.steps_left_in_epoch())
        )
        return step

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        args.max_steps, state.global_step = self._max_steps, int(state.global_step)
        self.batches.started = True
        self.batches.has_steps_left = state.global_step < state.max_steps

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trained += 1

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trained += 1
        batches = self.batches
        step = batches.first + self._trained // self._slices
        self._state = batches.loader.state_dict(step) | {"epoch": batches.epoch}
        if not batches.follows:
            state.epoch = batches.epoch + step / batches.length

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trained = 0
        self.batches.end_epoch()
        if self._max_steps <= 0 and self.batches.epoch >= args.num_train_epochs:
            control.should_training_stop = True


class EvaluationBatches(Batches):
    """One pass over the first epoch, whose results count every sample once."""

    remainder = 0
    """Accelerate has nothing to cut off."""

    def __init__(self, loader: Loader, collator: Collator, trainer: Any) -> None:
        super().__init__(loader, collator)
        self._accelerator = trainer.accelerator
        self._gathers_objects = trainer.args.eval_use_gather_object
        self._parallelism = Parallelism.of(trainer)
        self._packs = loader.max_tokens is not None
        self.end_of_dataloader = False
        self.is_uneven = False
        """Whether the ranks' batches of this step may differ in size."""
        self.has_loss = False
        """Whether the next thing to be gathered is this step's loss."""
        self.samples = 0
        self._loss_sum = self._weight_sum = 0.0

    def __iter__(self) -> Iterator[Any]:
        self.loader.set_epoch(0)
        self.loader.seek(0)
        self.samples, self._loss_sum, self._weight_sum = 0, 0.0, 0.0
        batches = iter(self.loader)
        following = next(batches, None)
        self._accelerator.gradient_state._add_dataloader(self)
        try:
            while (batch := following) is not None:
                following = next(batches, None)
                self.end_of_dataloader = following is None
                self.is_uneven = self._packs or batch.global_valid < self.loader.global_batch_size
                if not self._packs:
                    drop_repeats(batch)
                inputs = self._collator(batch)
                self._valid, self._weight = batch.valid, self._collator.weight(batch, inputs)
                valid = self._of_each_rank([batch.valid])[:: self._parallelism.peers]
                self.samples += int(valid.sum())
                yield inputs
        finally:
            self._accelerator.gradient_state._remove_dataloader(self)

    def mean_loss(self) -> float | None:
        return self._loss_sum / self._weight_sum if self._weight_sum else None

    def gather(self, data: Any) -> Any:
        """All ranks' results of this step, without those of padding and of tensor peers."""
        accelerator = self._accelerator
        if self.has_loss:
            self.has_loss = False
            return self._gather_losses(data.flatten()[0])
        counts = self._valid and accelerator.process_index % self._parallelism.tensor == 0
        if self._gathers_objects:
            return accelerator.gather_for_metrics(data if counts else [], use_gather_object=True)
        if accelerator.num_processes == 1:
            return data

        def gather_rows(tensor: Any) -> Any:
            tensor = torch.atleast_1d(tensor)
            sizes = self._of_each_rank([len(tensor) if counts else 0]).flatten().int().tolist()
            padded = accelerator.gather(accelerator.pad_across_processes(tensor))
            shares = padded.tensor_split(len(sizes))
            return torch.cat([share[:size] for share, size in zip(shares, sizes, strict=True)])

        return recursively_apply(gather_rows, data, error_on_other_type=True)

    def _of_each_rank(self, numbers: list[float]) -> Any:
        row = torch.tensor([numbers], dtype=torch.float32, device=self._accelerator.device)
        return self._accelerator.gather(row).cpu().double()

    def _gather_losses(self, loss: Any) -> Any:
        """Each sample's batch's loss."""
        rows = self._of_each_rank([loss.item(), self._valid, self._weight])
        losses, valid, weights = rows.view(-1, self._parallelism.peers, 3).mean(1).unbind(1)
        if self._packs:
            self._loss_sum += (losses * weights)[weights > 0].sum().item()
            self._weight_sum += weights.sum().item()
        return losses.float().repeat_interleave(valid.long()).to(loss.device)
