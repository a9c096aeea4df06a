"""Keeps a loader and Lightning's training loop at the same batch.

The loop counts batches itself, measures its loaders once, and reads a batch ahead of those that
have no length. None of that is public, so the differential test is what holds this to Lightning.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from latentd._errors import UsageError
from latentd._frameworks import _callers

if TYPE_CHECKING:
    from latentd._loader._torch_loader import TorchLoader


def _fit_loop(loader: TorchLoader, method: str) -> Any:
    """The loop that trains on this loader, if that method of it is calling."""
    frame = _callers.find("lightning.pytorch.loops.fit_loop", f"_FitLoop.{method}")
    loop = None if frame is None else frame.f_locals["self"]
    combined = getattr(loop, "_combined_loader", None)
    return loop if combined is not None and loader in combined.flattened else None


def strategy_for(loader: TorchLoader) -> Any:
    """The strategy of the `Trainer` or `Fabric` that is setting this loader up, if one is."""
    connector = "lightning.pytorch.trainer.connectors.data_connector"
    frame = _callers.find(connector, "_check_dataloader_iterable")
    if frame is not None and frame.f_back is not None and frame.f_locals["dataloader"] is loader:
        return frame.f_back.f_locals["self"].trainer.strategy
    frame = _callers.find("lightning.fabric.fabric", "Fabric._setup_dataloader")
    return None if frame is None else frame.f_locals["self"].strategy


def check_mesh(loader: TorchLoader, strategy: Any) -> None:
    slices = (getattr(strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas")
    if slices is not None and loader.mesh.data[1] > slices:
        raise UsageError(
            f"this loader cuts each batch into {loader.mesh.data[1]} slices, but Lightning has "
            f"{slices} data-parallel ranks, and needs the same batches on their tensor-parallel "
            "peers. Make the loader with mesh=strategy.device_mesh"
        )


def begin_epoch(loader: TorchLoader, epoch: int) -> None:
    """What `sampler.set_epoch` does."""
    if _callers.find("lightning.fabric.wrappers", "_FabricDataLoader.__iter__"):
        # Fabric counts passes from 0 in every process, which would undo a resume.
        if loader.step and not loader._sought and not loader._stream.request.follows:
            loader.set_epoch(loader.epoch + 1)
        return
    loop = _fit_loop(loader, "on_advance_start")
    if loop is None:
        loader.set_epoch(epoch)
        return
    # Lightning loads the states when it sets up its loaders, which `estimated_stepping_batches`
    # makes it do before it has read the checkpoint.
    late = loop.restarting and bool(loop._combined_loader_states_to_load)
    loop._load_combined_loader_states()
    before = loader.epoch
    loader.set_epoch(epoch)
    # A loop that resumes keeps the iterator that it has, and what that has read ahead.
    keeps_iterator = loop.restarting or getattr(loop, "is_resuming", False)
    if late or (keeps_iterator and loader.epoch != before and _read_ahead(loop)):
        iter(loop._data_fetcher)
    if not loader._stream.request.follows:
        _measure_again(loader, loop)
    _leave_ended_epoch(loop, has_length=not loader._stream.request.follows)


def _read_ahead(loop: Any) -> int:
    return len(getattr(loop._data_fetcher, "batches", ()))


def _leave_ended_epoch(loop: Any, *, has_length: bool) -> None:
    """After two kinds of checkpoint, Lightning names the next epoch but keeps the last one's count
    of batches, and so would cut the new epoch short."""
    batches = loop.epoch_loop.batch_progress
    on_last_batch = getattr(loop.epoch_loop, "restarted_on_train_batch_end", False)
    if getattr(loop, "restarted_on_epoch_end", False):  # That is, with `max_steps`.
        loop.epoch_progress.increment_completed()
        loop.reset_restart_stage()
        batches.reset_on_run()
    elif on_last_batch and batches.is_last_batch and not has_length:
        batches.increment_completed()
        loop.epoch_loop.reset_restart_stage()
        batches.reset_on_run()


def is_evaluating() -> bool:
    return bool(_callers.find("lightning.pytorch.loops.evaluation_loop", "_EvaluationLoop."))


def _measure_again(loader: TorchLoader, loop: Any) -> None:
    """A loaded state may name a version of the data that has another length."""
    trainer, combined = loop.trainer, loop._combined_loader
    share = trainer.limit_train_batches
    limit = min(len(loader), share) if isinstance(share, int) else int(len(loader) * share)
    index = combined.flattened.index(loader)
    if combined.limits[index] == limit and loop._data_fetcher.length == loop.max_batches:
        return
    combined.limits[index] = limit
    if loop._data_fetcher.length is not None:
        loop.max_batches = loop._data_fetcher.length = len(combined)
        if isinstance(interval := trainer.val_check_interval, float):
            trainer.val_check_batch = max(1, int(loop.max_batches * interval))


def trained_batches(loader: TorchLoader) -> int | None:
    """How many of the epoch's batches a checkpoint counts, if that is fewer than were taken."""
    loop = _fit_loop(loader, "on_save_checkpoint")
    ahead = 0 if loop is None else _read_ahead(loop)
    return loader.step - ahead if 0 < ahead <= loader.step else None


def count_packs_again(loader: TorchLoader) -> None:
    """On other ranks, the same steps are another number of packs for each."""
    loop = _fit_loop(loader, "_load_combined_loader_states")
    if loop is None or len(loop._combined_loader.flattened) > 1 or not loader.step:
        return
    counts = loop.epoch_loop.batch_progress.current
    more = loader.step - counts.processed
    for field in dataclasses.fields(counts):
        setattr(counts, field.name, getattr(counts, field.name) + more)
