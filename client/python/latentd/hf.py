"""Loaders for Transformers' `Trainer` and its subclasses, from Transformers 4.46 on.

By itself the Trainer would batch and shard a loader again, and resume by reading through the epoch.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import transformers

from latentd import _mesh
from latentd._errors import ConflictError, InvalidError, NotFoundError, UsageError
from latentd._ffi import _arguments
from latentd._frameworks._hf_inputs import Collator, Parallelism
from latentd._frameworks._hf_loops import (
    Batches,
    EvaluationBatches,
    LatentdPosition,
    TrainingBatches,
)
from latentd._loader._loader import Loader
from latentd._loader._stream import Stream
from latentd._loader._torch_loader import TorchLoader

__all__ = ["Trainer", "attach"]

AnyTrainer = TypeVar("AnyTrainer", bound=transformers.Trainer)
_KEY = LatentdPosition.__name__
"""Of the loader's state, among the `stateful_callbacks` in trainer_state.json."""

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


def attach(
    trainer: AnyTrainer,
    train_loader: Loader | None,
    eval_loader: Loader | Mapping[str, Loader] | None = None,
) -> AnyTrainer:
    """Has a `transformers.Trainer`, or any subclass of it, train and evaluate on loaders.

    They replace its datasets, and `evaluate` and `predict` take loaders too. Checkpoints hold the
    position in the data. Every rank must call this. Returns the trainer.
    """
    if not isinstance(trainer, transformers.Trainer):
        raise InvalidError(f"attach takes a transformers.Trainer, not a {type(trainer).__name__}")
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (4, 46):
        raise UsageError(
            f"this needs Transformers 4.46 or later, and {transformers.__version__} is installed"
        )
    for loader in (train_loader, *_each(eval_loader)):
        if loader is not None and not isinstance(loader, Loader):
            raise InvalidError(
                "attach takes the loaders that rows(), samples() and packs() return, not a "
                f"{type(loader).__name__}"
            )
    if not isinstance(trainer, _WithLoaders):
        kind = type(trainer)
        # The name goes into model cards and logs.
        trainer.__class__ = type(kind.__name__, (_WithLoaders, kind), {"__module__": __name__})
    attached: Any = trainer
    if eval_loader is not None:
        attached.eval_dataset = eval_loader if isinstance(eval_loader, Loader) else {**eval_loader}
    if train_loader is not None:
        attached.train_dataset = train_loader
    return trainer


def _each(datasets: Any) -> list[Any]:
    return list(datasets.values()) if isinstance(datasets, Mapping) else [datasets]


@contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            del own[name]
        own.update(before)


def _reopened(loader: Loader, mesh: _mesh.Mesh, seed: int, refusal: str) -> Loader:
    request = loader._stream.request
    cursor = getattr(getattr(request, "following", None), "cursor", None)
    moves = mesh != loader.mesh
    if request.replica_role or loader._output.dtensor or (moves and (loader._partitions or cursor)):
        raise UsageError(refusal)
    request = dataclasses.replace(request.placed(mesh), seed=seed)
    stream = Stream(loader._stream.own_dataset, request)
    return type(loader)(stream, loader._output, mesh, loader._partitions)


def _fit(loader: Loader, trainer: Any, seed: int | None = None) -> None:
    """Gives a loader the slice, and the seed, that the Trainer would give a `DataLoader`.

    One that was made for anything but the whole world keeps its data rank.
    """
    if not isinstance(loader, TorchLoader):
        raise InvalidError(
            'the Trainer needs tensors, so make the loader without framework="numpy" or "jax"'
        )
    loader._join_world()
    axes, args = Parallelism.of(trainer), trainer.args
    data, context = loader.mesh.data, loader.mesh.context
    if data == (args.process_index, args.world_size):
        data = (args.process_index // axes.peers, args.world_size // axes.peers)
    # The Trainer cuts sequences itself.
    mesh = _mesh.Mesh(data, (0, 1) if axes.context * axes.sequence > 1 else context)
    own_seed = loader._stream.request.seed
    seed = own_seed if seed is None else seed
    if (mesh, seed) != (loader.mesh, own_seed):
        wanted = f"seed={seed}" if mesh == loader.mesh else f"mesh=latentd.{mesh}"
        fitted = _reopened(loader, mesh, seed, f"for this Trainer, make the loader with {wanted}")
        # The user's object stays the one that is read, and its first stream frees its memory.
        loader.close()
        vars(loader).update(vars(fitted))


def _seed(loader: Loader, data_seed: int | None, saved: Mapping[str, Any]) -> int:
    given: int = vars(loader).setdefault("_given_seed", loader._stream.request.seed)
    if data_seed is None or saved.get("loader", {}).get("seed") == given:
        return given
    if given not in (0, _arguments.seed(data_seed)):
        raise ConflictError(
            f"the loader has seed={given} and the Trainer data_seed={data_seed}; give only one"
        )
    return _arguments.seed(data_seed)


def _read_checkpoint(folder: str) -> tuple[int, dict[str, Any]]:
    """Its global step, and what it holds about a loader."""
    state = json.loads((Path(folder) / "trainer_state.json").read_text())
    return state["global_step"], (state.get("stateful_callbacks") or {}).get(_KEY, {})


class _WithLoaders(_Base):  # type: ignore[misc]
    """Goes before a Trainer's class. Datasets that are no loaders are left to that class."""

    _position: LatentdPosition | None = None
    """While it trains on a loader."""
    _evaluated: EvaluationBatches | None = None
    _given_accumulation: tuple[int, int] | None = None
    """What the user gave, and what packs made of it."""

    def _columns(self) -> list[str] | None:
        if not self.args.remove_unused_columns:
            return None
        self._set_signature_columns_if_needed()
        return [*self._signature_columns, "inputs_embeds"]

    def num_examples(self, dataloader: Any) -> int:
        loader = dataloader.loader if isinstance(dataloader, Batches) else dataloader
        if isinstance(loader, Loader):
            return int(loader.stats()["eligible"]) - loader.dropped
        return int(super().num_examples(dataloader))

    # Training

    def get_train_dataloader(self) -> Any:
        loader = self.train_dataset
        if self._position is not None:
            return self._position.batches
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        _fit(loader, self, _seed(loader, self.args.data_seed, {}))
        loader.set_epoch(0)
        return TrainingBatches(loader, Collator(self, loader, self._columns()))

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        **options: Any,
    ) -> Any:
        run = super()._inner_training_loop
        if not isinstance(self.train_dataset, Loader):
            return run(batch_size, args, resume_from_checkpoint, **options)
        position, global_step = self._start(self.train_dataset, resume_from_checkpoint)
        max_steps = position.max_steps(global_step, self.args.num_train_epochs)
        # It corrects `state.epoch` before other callbacks read that.
        self.callback_handler.callbacks.insert(0, position)
        try:
            with _replaced(self, _position=position), _replaced(self.args, max_steps=max_steps):
                return run(batch_size, args, resume_from_checkpoint, **options)
        finally:
            self.remove_callback(position)

    def _start(self, loader: Loader, checkpoint: str | None) -> tuple[LatentdPosition, int]:
        args = self.args
        global_step, saved = _read_checkpoint(checkpoint) if checkpoint else (0, {})
        if args.ignore_data_skip:
            saved = {}
        elif checkpoint and not saved:
            raise NotFoundError(
                f"the checkpoint {str(checkpoint)!r} was not saved with a latentd loader, so its "
                "place in the data is unknown; ignore_data_skip=True starts its epoch anew"
            )
        _fit(loader, self, _seed(loader, args.data_seed, saved))
        if saved:
            loader.load_state_dict(saved["loader"])
        else:
            loader.set_epoch(0)
        self._accumulate(loader.accumulation_steps)
        batches = TrainingBatches(loader, Collator(self, loader, self._columns()))
        position = LatentdPosition(batches, args, saved, Parallelism.of(self).sequence)
        if checkpoint and not saved and not batches.follows:
            batches.epoch, batches.first = global_step // position.steps_for(len(batches)), 0
        return position, global_step

    def _accumulate(self, packs: int) -> None:
        """An optimizer step takes whole steps of the loader."""
        given = now = self.args.gradient_accumulation_steps
        if self._given_accumulation and self._given_accumulation[1] == now:
            given = self._given_accumulation[0]
        # DeepSpeed has the number in its own configuration.
        wanted = packs if given == 1 and not self.is_deepspeed_enabled else given
        if wanted % packs:
            raise ConflictError(
                f"a step of the loader has {packs} packs for each rank, and "
                f"gradient_accumulation_steps is {given}; set it to {packs} or a multiple of that"
            )
        self.args.gradient_accumulation_steps, self._given_accumulation = wanted, (given, wanted)
        # These two multiply the loss by the number, for Accelerate to divide it again.
        if transformers.__version__ in ("4.46.0", "4.46.1"):
            self.accelerator.gradient_accumulation_steps = wanted

    def _load_callback_state(self) -> None:
        """The Trainer calls this between loading its state and working out where to go on."""
        if self._position is not None:
            self.state.stateful_callbacks.pop(_KEY, None)
            self.state.global_step = self._position.resumed_step(self.state.global_step)
        super()._load_callback_state()

    def _run_epoch(self, *arguments: Any, **options: Any) -> Any:
        position = self._position
        if position is not None and not position.batches.follows and "steps_in_epoch" in options:
            options["steps_in_epoch"] = len(position.batches) * Parallelism.of(self).sequence
            options["num_update_steps_per_epoch"] = position.steps_left_in_epoch()
        return super()._run_epoch(*arguments, **options)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, *arguments: Any) -> Any:
        # Transformers 4 reckons an epoch's last step from its samples, and can so lose batches.
        if self._position is not None:
            num_batches = max(num_batches, self.args.gradient_accumulation_steps)
        return super().get_batch_samples(epoch_iterator, num_batches, *arguments)

    def get_total_train_batch_size(self, args: Any) -> int:
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            return int(super().get_total_train_batch_size(args))
        steps: int = args.gradient_accumulation_steps
        if getattr(loader, "batch_size", None) is not None:
            return loader.global_batch_size * steps
        return round(self.num_examples(loader) * steps / len(loader))

    def _save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if self._position is not None:
            self.state.stateful_callbacks[_KEY] = self._position.saved()
        super()._save_checkpoint(*arguments, **options)

    # Evaluation

    def evaluate(self, eval_dataset: Any = None, *arguments: Any, **options: Any) -> Any:
        if not any(isinstance(each, Loader) for each in _each(eval_dataset)):
            return super().evaluate(eval_dataset, *arguments, **options)
        # Subclasses tokenize a dataset that they are given here.
        with _replaced(self, eval_dataset=eval_dataset):
            return super().evaluate(None, *arguments, **options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(chosen, str):
            chosen = self.eval_dataset[chosen]
        if isinstance(chosen, Loader):
            return self._for_evaluation(chosen)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._for_evaluation(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def _for_evaluation(self, loader: Loader) -> EvaluationBatches:
        _fit(loader, self)
        if self._position is not None and loader is self.train_dataset:
            refusal = "this loader is being trained on; make a second one for evaluation"
            loader = _reopened(loader, loader.mesh, loader._stream.request.seed, refusal)
        return EvaluationBatches(loader, Collator(self, loader, self._columns()), self)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, EvaluationBatches):
            return super().evaluation_loop(dataloader, *arguments, **options)
        predict = self.prediction_step

        def prediction_step(*arguments: Any, **options: Any) -> Any:
            result = predict(*arguments, **options)
            dataloader.has_loss = result[0] is not None
            return result

        own = {"prediction_step": prediction_step, "gather_function": dataloader.gather}
        # Releases that count no tokens here would still multiply the loss by the ranks.
        counts = hasattr(transformers.Trainer, "_get_num_items_in_batch")
        settings = {} if counts else {"average_tokens_across_devices": False}
        with _replaced(self, _evaluated=dataloader, **own), _replaced(self.args, **settings):
            output = super().evaluation_loop(dataloader, *arguments, **options)
        if (loss := dataloader.mean_loss()) is not None:
            prefix = options.get("metric_key_prefix", arguments[3] if arguments[3:] else "eval")
            output.metrics[f"{prefix}_loss"] = loss
        return output._replace(num_samples=dataloader.samples)

    def _get_num_items_in_batch(self, *arguments: Any, **options: Any) -> Any:
        """Batches of different sizes are weighed afterwards, so each needs its own mean loss, and
        not its share of all ranks' mean."""
        count = super()._get_num_items_in_batch
        uneven = self._evaluated is not None and self._evaluated.is_uneven
        if not uneven or not self.args.average_tokens_across_devices:
            return count(*arguments, **options)
        with _replaced(self.args, average_tokens_across_devices=False):
            own = count(*arguments, **options)
        return own if own is None else own * self.args.world_size


class Trainer(_WithLoaders, transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` that takes loaders as `train_dataset` and `eval_dataset`, as one
    does after `attach`. It keeps fields that a subclass or the model's `**kwargs` may want."""

    def _columns(self) -> list[str] | None:
        model: Any = self.model
        takes_any = inspect.getfullargspec(model.forward).varkw is not None
        return None if takes_any or type(self) is not Trainer else super()._columns()
