"""A Transformers `Trainer` that takes latentd loaders as its datasets.

The stock one would batch and shard a loader again, and would resume by reading through the epoch.
"""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

from latentd._errors import NotFoundError, UsageError
from latentd._loader import Loader


class LatentdPosition(transformers.TrainerCallback, ExportableState):
    """Puts the loader's state into each checkpoint's trainer_state.json."""

    def __init__(self, loader: Loader | None = None) -> None:
        self.loader = loader

    def state(self) -> dict[str, Any]:
        return {
            "args": {},
            "attributes": {},
            "loader": None if self.loader is None else self.loader.state_dict(),
        }


class Trainer(transformers.Trainer):
    """Pass a loader as `train_dataset` or `eval_dataset`. Its batches go to the model as they are,
    so the loader's batch size counts and `per_device_train_batch_size` does not."""

    def train(
        self, resume_from_checkpoint: str | bool | None = None, *arguments: Any, **options: Any
    ) -> Any:
        loader = self.train_dataset
        if isinstance(loader, Loader):
            if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
                raise UsageError(
                    f"transformers {transformers.__version__} cannot resume from a "
                    "loader's state; upgrade it"
                )
            if self.args.restore_callback_states_from_checkpoint:
                raise UsageError(
                    "restore_callback_states_from_checkpoint would detach the loader "
                    "from later checkpoints; leave it off"
                )
            self.remove_callback(LatentdPosition)
            self.add_callback(LatentdPosition(loader))
            folder = (
                get_last_checkpoint(self.args.output_dir)
                if resume_from_checkpoint is True
                else resume_from_checkpoint
            )
            if folder:
                loader.load_state_dict(_saved_state(Path(folder)))
        return super().train(resume_from_checkpoint, *arguments, **options)

    def get_train_dataloader(self) -> Any:
        if isinstance(self.train_dataset, Loader):
            return self.train_dataset
        return super().get_train_dataloader()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, Loader):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(chosen, str) and isinstance(self.eval_dataset, dict):
            chosen = self.eval_dataset[chosen]
        if not isinstance(chosen, Loader):
            return super().get_eval_dataloader(eval_dataset)
        chosen.set_epoch(0)  # Every evaluation sees the same rows.
        return chosen

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, Loader):
            return int(dataloader.stats()["eligible"]) - dataloader.dropped
        return super().num_examples(dataloader)


def _saved_state(checkpoint: Path) -> Any:
    try:
        callbacks = json.loads((checkpoint / "trainer_state.json").read_text())[
            "stateful_callbacks"
        ]
        return callbacks[LatentdPosition.__name__]["loader"]
    except (OSError, KeyError):
        raise NotFoundError(
            f"the checkpoint {str(checkpoint)!r} holds no loader state; it was not saved "
            "by latentd.hf.Trainer"
        ) from None
