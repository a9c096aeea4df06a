"""hf.py OUTPUT, on two ranks, runs the Trainer's part of the differential matrix, and what else
needs several ranks. Importing takes longest, so the two processes also share the runs of one rank:
before they make their process group, and after they have ended it."""

import gc
import math
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[1]))

import differential
import safetensors.torch
import torch
import torch.distributed as dist
import trainers
import transformers
from accelerate.state import AcceleratorState
from differential import EPOCHS
from job import attempt, write_results
from torch.utils.data import DataLoader
from trainers import OLDEST

import latentd.hf

OUTPUT, PROCESS = Path(sys.argv[1]), int(os.environ["RANK"])
cache = latentd.connect()
transformers.logging.set_verbosity_error()


def place():
    return (dist.get_rank(), 2) if dist.is_initialized() else (0, 1)


def arguments(folder="scratch", **options):
    backend = {"ddp_backend": "gloo"} if dist.is_initialized() else {}
    return trainers.arguments(OUTPUT / folder, **backend, **options)


class Steps(transformers.TrainerCallback):
    """Notes how many batches the model had seen at each optimizer step."""

    def __init__(self, model):
        self.model, self.ends = model, []

    def on_step_end(self, args, state, control, **_):
        self.ends.append(len(self.model.seen))


class Unsized:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


class ReferenceTrainer(transformers.Trainer):
    def get_train_dataloader(self):
        return self.batches


def metrics(prediction):
    errors = prediction.predictions - prediction.label_ids
    return {"count": len(errors), "error": (errors**2).mean()}


def make_trainer(kind, case, accumulation, steps, folder="scratch", **options):
    """`steps` limits a follower, which has no epochs to count."""
    if case.kind == "follower":
        options["max_steps"] = steps
    if case.validates:
        options |= {"eval_strategy": "steps", "eval_steps": 1}
    args = arguments(
        folder,
        gradient_accumulation_steps=accumulation,
        per_device_eval_batch_size=4 // place()[1],
        **{"num_train_epochs": EPOCHS} | options,
    )
    held_out = differential.validation_reference(cache, 1).dataset
    return kind(differential.Model(), args, eval_dataset=held_out, compute_metrics=metrics)


def outcome(trainer, checkpoint=None):
    steps = Steps(trainer.model)
    trainer.add_callback(steps)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(checkpoint)
    return {
        "seen": trainer.model.seen,
        "ends": steps.ends,
        "global_step": trainer.state.global_step,
        "weights": trainer.model.weight.tolist(),
        "evaluations": [entry for entry in trainer.state.log_history if "eval_loss" in entry],
    }


def with_loader(trainer, case, checkpoint=None):
    with (
        differential.training_loader(cache, case.kind) as training,
        differential.validation_loader(cache) as validation,
    ):
        return outcome(latentd.hf.attach(trainer, training, validation), checkpoint)


def steps_for(lengths, accumulation):
    if OLDEST:
        return sum(lengths) // accumulation
    return sum(math.ceil(length / accumulation) for length in lengths)


def run_through(case):
    rank, ranks = place()
    settings = case, case.accumulation, steps_for([case.batches] * EPOCHS, case.accumulation)
    saving = {"folder": str(case), "save_strategy": "steps", "save_steps": 1}
    found = with_loader(make_trainer(transformers.Trainer, *settings, **saving), case)
    reference = make_trainer(ReferenceTrainer, *settings)
    batches = differential.training_reference(cache, case.kind, ranks, rank)
    reference.batches = Unsized(batches) if case.kind == "follower" else batches
    if rank == 0:
        torch.save(found["ends"], OUTPUT / str(case) / "ends")
    return {"loader": found, "reference": outcome(reference)}


def run_resumed(case):
    rank, ranks = place()
    folder = OUTPUT / str(case.uninterrupted)
    ends, (epoch, batches) = torch.load(folder / "ends"), case.checkpoint
    step = 1 + sum(end < epoch * case.batches + batches for end in ends)
    checkpoint = folder / f"checkpoint-{step}"
    # On other ranks, each has another number of a step's packs.
    scale = case.ranks / ranks if case.kind == "packs" else 1
    accumulation, trained = int(case.resumed_accumulation * scale), int(ends[step - 1] * scale)
    epochs = differential.batches_of(cache, case.kind, rank, ranks)
    left = [each[max(trained - i * len(each), 0) :] for i, each in enumerate(epochs)]
    steps = step + steps_for(list(map(len, left)), accumulation)
    trainer = make_trainer(transformers.Trainer, case, accumulation, steps)
    result = {"step": step, "loader": with_loader(trainer, case, str(checkpoint))}
    if case.change == "accumulation":
        result["left"] = [batch["id"].flatten().tolist() for each in left for batch in each]
        weights = safetensors.torch.load_file(checkpoint / "model.safetensors")
        for each in filter(None, left):
            steps = math.ceil(len(each) / accumulation)
            reference = make_trainer(
                ReferenceTrainer, case, accumulation, steps, num_train_epochs=1
            )
            reference.model.load_state_dict(weights)
            reference.batches = DataLoader(each, batch_size=None)
            result.setdefault("epochs", []).append(outcome(reference))
            weights = reference.model.state_dict()
    return result


def language_model(make):
    """How far training and evaluation on packs are from those on single samples."""
    texts, model = cache.dataset("texts"), trainers.llama()
    packs = {"max_tokens": 14, "packs_per_step": 4, "drop_last": False}
    steps = trainers.keys_by_step(texts.packs(**packs, mesh=latentd.Mesh()))
    expected = trainers.trained_unpacked(model, texts, steps)
    trainer = make(model, texts.packs(**packs))
    trainer.train()
    loss = trainers.unpacked_loss(model, texts, range(21)).item()
    few = texts.packs(14, keys=[3, 4, 5], max_samples=1, drop_last=False)  # One pack is padding.
    return {
        "distance": trainers.distance(model, expected),
        "losses": [trainer.evaluate(texts.packs(**packs))["eval_loss"], loss],
        "few": [
            trainer.evaluate(few)["eval_loss"],
            trainers.unpacked_loss(model, texts, [3, 4, 5]).item(),
        ],
        "labels": int((trainer.predict(texts.packs(**packs)).label_ids >= 0).sum()),
    }


def stock(model, loader):
    args = arguments(average_tokens_across_devices=True)
    return latentd.hf.attach(transformers.Trainer(model, args), loader)


def sft(model, loader):
    return trainers.sft_trainer(model, OUTPUT / "scratch", loader, ddp_backend="gloo")


def uneven_packs(loader):
    output = latentd.hf.Trainer(differential.Model(), arguments()).predict(loader)
    error = ((output.predictions - output.label_ids) ** 2).mean().item()
    return {"rows": len(output.predictions), "losses": [output.metrics["test_loss"], error]}


def peers(axis, loader):
    """Accelerate sets these axes up only on accelerators, so here the Trainer only reports them."""
    kind = type("Trainer", (transformers.Trainer,), {f"get_{axis}_size": lambda self: 2})
    return latentd.hf.attach(kind(trainers.llama(), arguments()), loader)


def batches_of_peers():
    texts = cache.dataset("texts")
    options = {"batch_size": 3, "pad": ["input_ids"], "shuffle": False}
    cut = latentd.Mesh(context=(PROCESS, 2))
    loaders = {
        "tp": peers("tp", texts.samples(**options)),
        "cp": peers("cp", texts.samples(**options)),
        "cp, cut": peers("cp", texts.samples(**options, mesh=cut)),
    }
    found = {
        name: [batch["input_ids"].tolist() for batch in trainer.get_train_dataloader()]
        for name, trainer in loaders.items()
    }
    trainer = peers("tp", None)
    found["predicted"] = len(trainer.predict(texts.samples(**options)).predictions)
    found["packs"] = attempt(peers("cp", texts.packs(14)).train)
    return found


@contextmanager
def alone():
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    AcceleratorState._reset_state(reset_partial_state=True)
    with mock.patch.dict(os.environ):
        for name in names:
            del os.environ[name]
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


cases = differential.chosen(differential.matrix(), 12)
through = sorted({case.uninterrupted for case in cases}, key=str)
resumed = [case for case in cases if case.resume]
results = {}
gc.freeze()  # Each run of a Trainer collects garbage, which would walk through all modules.
with alone():
    for case in [case for case in through if case.ranks == 1][PROCESS::2]:
        results[str(case)] = run_through(case)
    made_early = cache.dataset("packs").packs(7, drop_last=False)

dist.init_process_group("gloo")
results |= {str(case): run_through(case) for case in through if case.ranks == 2}
dist.barrier()
results |= {str(case): run_resumed(case) for case in resumed if case.resumed_ranks == 2}
results["stock"] = language_model(stock)
if not OLDEST:
    results["sft"] = language_model(sft)
results |= {"uneven": uneven_packs(made_early), "peers": batches_of_peers()}
dist.destroy_process_group()

with alone():
    for case in [case for case in resumed if case.resumed_ranks == 1][PROCESS::2]:
        results[str(case)] = run_resumed(case)
write_results(OUTPUT, results)
