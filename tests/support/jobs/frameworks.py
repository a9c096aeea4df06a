"""frameworks.py OUTPUT runs the cases in OUTPUT/cases.json, each with a loader and a `DataLoader`.

Importing the frameworks takes longer than all the training, so this does that once and forks the
ranks. One rank goes first and last, for two to resume its checkpoints and it theirs.
"""

import gc
import json
import logging
import multiprocessing
import os
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import differential
import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator, ParallelismConfig
from accelerate.state import AcceleratorState
from differential import EPOCHS, Case, Model
from job import attempt
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import latentd

OUTPUT = Path(sys.argv[1])


class Run:
    """One training, with a loader if it is `ours`, and what it saw."""

    def __init__(self, cache, framework, case, ours, wanted):
        self.cache, self.case, self.ours = cache, case, ours
        self.rank, self.ranks = int(os.environ.get("RANK", 0)), case.resumed_ranks
        self.accumulation = case.resumed_accumulation
        self.folder = OUTPUT / framework / str(case.uninterrupted)
        self.saves = {other.checkpoint: self.folder / other.resume for other in wanted}
        self.batches = case.batches * (case.ranks if case.kind == "packs" else 1)
        self.batches //= self.ranks if case.kind == "packs" else 1
        self.epoch = self.skip = 0
        if case.resume:
            self.checkpoint = self.folder / case.resume
            self.epoch, trained = case.checkpoint
            self.skip = trained * self.batches // case.batches
        self.model, self.steps, self.metrics = Model(), [], {}

    def optimizer(self):
        optimizer = torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.5)
        optimizer.register_step_post_hook(lambda *_: self.steps.append(len(self.model.seen)))
        return optimizer

    def loader(self):
        return differential.training_loader(self.cache, self.case.kind)

    def reference(self):
        """This rank's batches, in a `DataLoader` whose first pass begins at the checkpoint."""
        epochs = differential.batches_of(self.cache, self.case.kind, self.rank, self.ranks)
        return DataLoader(
            [batch for epoch in epochs for batch in epoch],
            sampler=Steps(self.batches, self.epoch, self.skip),
            batch_size=None,
        )

    def outcome(self):
        weights = self.model.weight.tolist()
        return {
            "seen": self.model.seen,
            "steps": self.steps,
            "weights": weights,
            "metrics": self.metrics,
        }


class Steps:
    def __init__(self, length, epoch, skip):
        self.length, self.epoch, self.first = length, epoch, epoch * length + skip

    def __len__(self):
        return self.length

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from range(max(self.epoch * self.length, self.first), (self.epoch + 1) * self.length)


def with_accelerate(run):
    """The loop of diffusers' examples, and on resuming also that of Accelerate's own."""
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=run.accumulation)
    if run.ours:
        loaders = run.loader(), differential.validation_loader(run.cache)
    else:
        loaders = (
            differential.training_reference(run.cache, run.case.kind, run.ranks),
            differential.validation_reference(run.cache, run.ranks),
        )
    model, optimizer, training, held_out = accelerator.prepare(run.model, run.optimizer(), *loaders)
    first, skip = divmod(run.epoch * run.batches + run.skip, run.batches)
    if run.case.resume:
        accelerator.load_state(run.checkpoint)
        if not run.ours:
            training.set_epoch(first)
    for epoch in range(first, EPOCHS):
        model.train()
        batches, skipped = training, skip if epoch == first else 0
        if skipped and (run.case.validates or not run.ours):
            batches = accelerator.skip_first_batches(training, skipped)
        elif not run.ours:
            training.set_epoch(epoch)
        for trained, batch in enumerate(batches, skipped + 1):
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if (epoch, trained) in run.saves:
                accelerator.save_state(run.saves[epoch, trained], safe_serialization=False)
        if run.case.validates:
            model.eval()
            with torch.no_grad():
                logits = [accelerator.gather_for_metrics(model(**b)["logits"]) for b in held_out]
            run.metrics[epoch] = torch.cat(logits).flatten().tolist()


class Module(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.model = run, run.model

    def train_dataloader(self):
        return self.run.loader() if self.run.ours else self.run.reference()

    def val_dataloader(self):
        loader = differential.validation_loader(self.run.cache)
        return loader if self.run.ours else DataLoader(list(map(dict, loader)), batch_size=None)

    def configure_optimizers(self):
        if self.run.case.validates:
            assert self.trainer.estimated_stepping_batches  # As a scheduler would.
        return self.run.optimizer()

    def training_step(self, batch, index):
        if self.run.ours:
            assert (batch.epoch, batch.step) == (self.current_epoch, index), self.run.case
        return self.model(**batch)["loss"]

    def validation_step(self, batch, index):
        loss = self.model(**batch)["loss"]
        self.log("loss", loss, batch_size=len(batch["x"]), sync_dist=True)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.run.metrics[self.current_epoch] = [self.trainer.callback_metrics["loss"].item()]

    def on_train_batch_end(self, outputs, batch, index):
        if path := self.run.saves.get((self.current_epoch, index + 1)):
            self.trainer.save_checkpoint(path)


def lightning_trainer(ranks, **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        **options,
    )


def with_lightning(run):
    path = run.checkpoint if run.case.resume else None
    if path and not run.ours:
        # Lightning's count of batches is that of the ranks that saved it.
        checkpoint = torch.load(path)
        loop = checkpoint["loops"]["fit_loop"]
        del loop["state_dict"]["combined_loader"]
        counts = loop["epoch_loop.batch_progress"]["current"]
        counts.update({name: n + run.skip - counts["processed"] for name, n in counts.items()})
        torch.save(checkpoint, path := OUTPUT / f"reference-{run.rank}.ckpt")
    lightning_trainer(
        run.ranks,
        max_epochs=EPOCHS,
        accumulate_grad_batches=run.accumulation,
        limit_val_batches=1.0 if run.case.validates else 0,
        use_distributed_sampler=run.ours,
    ).fit(Module(run), ckpt_path=path)


def with_torchdata(run):
    """A loop of one's own. The cases that accumulate 4 batches have workers."""
    workers = 2 * (run.accumulation == 4 and run.case.kind != "follower")
    training, optimizer = run.reference(), run.optimizer()
    if run.ours:
        training = StatefulDataLoader(run.loader(), batch_size=None, num_workers=workers)
    parts = {"model": run.model, "optimizer": optimizer} | ({"data": training} if run.ours else {})
    if run.case.resume:
        checkpoint = torch.load(run.checkpoint)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
    model = torch.nn.parallel.DistributedDataParallel(run.model) if run.ranks > 1 else run.model
    for epoch in range(run.epoch, EPOCHS):
        if not run.ours:
            training.sampler.set_epoch(epoch)
        for trained, batch in enumerate(training, 1 + run.skip * (epoch == run.epoch)):
            model(**batch)["loss"].backward()
            if trained % run.accumulation == 0 or trained == run.batches:
                optimizer.step()
                optimizer.zero_grad()
            if (epoch, trained) in run.saves and run.rank == 0:
                run.folder.mkdir(parents=True, exist_ok=True)
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save(states, run.saves[epoch, trained])


def train(cache, framework, case, ours, wanted=()):
    run = Run(cache, framework, case, ours, wanted)
    globals()[f"with_{framework}"](run)
    if dist.is_initialized():
        dist.barrier()
    return run.outcome()


def run_cases(cache, ranks, resumes):
    """The uninterrupted runs on this many ranks, or those that resume on them."""
    results = {}
    for framework, listed in json.loads((OUTPUT / "cases.json").read_text()).items():
        cases = [Case(**case) for case in listed]
        runs = (
            [case for case in cases if case.resume] if resumes else [c.uninterrupted for c in cases]
        )
        for case in dict.fromkeys(run for run in runs if run.resumed_ranks == ranks):
            wanted = [other for other in cases if other.resume and other.uninterrupted == case]
            result = results[f"{framework} {case}"] = {
                "loader": train(cache, framework, case, True, wanted)
            }
            if case.change or not case.resume:
                result["reference"] = train(cache, framework, case, False)
    return results


class Noting(lightning.LightningModule):
    def predict_step(self, batch, index):
        return batch["id"].tolist()


class Sequences(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(4))

    def forward(self, pack):
        self.given = [str(pack["x"].dtype), pack.cu_seqlens["x"].tolist(), pack.sample_keys]
        return pack["x"] @ self.weight


def on_two_ranks(cache, early):
    """What needs two ranks, and no second run to compare with."""
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, rows = Accelerator(cpu=True), cache.dataset("rows")
    results = {
        "early in Lightning": lightning_trainer(2).predict(Noting(), early[0]),
        "early in Accelerate": [batch["id"].tolist() for batch in accelerator.prepare(early[1])],
        "sharded again": attempt(
            lambda: next(iter(accelerator.prepare(DataLoader(rows.rows(2), batch_size=None))))
        ),
    }
    buckets = accelerator.prepare(cache.dataset("packs").samples(2, drop_last=False))
    gathered = [accelerator.gather_for_metrics(batch["id"][:, 0]) for batch in buckets]
    results["gathered from buckets"] = torch.cat(gathered).tolist()

    pack = next(iter(differential.training_loader(cache, "packs")))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model = fully_shard(Sequences(), mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    model(pack).sum().backward()
    expected = ["torch.bfloat16", pack.cu_seqlens["x"].tolist(), pack.sample_keys]
    results["FSDP2"] = [model.given, expected]

    class TensorParallel(DDPStrategy):
        distributed_sampler_kwargs = {"num_replicas": 1, "rank": 0}

    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=TensorParallel(), logger=False
    )
    results["peers in Lightning"] = attempt(lambda: trainer.predict(Noting(), rows.rows(2)))
    accelerator.state.parallelism_config = ParallelismConfig(tp_size=2)
    results["peers in Accelerate"] = attempt(lambda: accelerator.prepare_data_loader(rows.rows(2)))
    return results


def be_rank(name, rank, ranks, phases):
    cache, results = latentd.connect(), {}
    if ranks > 1:
        early = [differential.training_loader(cache, "rows") for _ in range(2)]
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ.update(TORCHELASTIC_RUN_ID="0", MASTER_ADDR="127.0.0.1")
        dist.init_process_group("gloo", f"file://{OUTPUT}/store", rank=rank, world_size=2)
    for resumes in phases:
        results |= run_cases(cache, ranks, resumes)
    if ranks > 1:
        results |= on_two_ranks(cache, early)
        dist.destroy_process_group()
    (OUTPUT / f"{name}-{rank}.json").write_text(json.dumps(results))


def launch(name, ranks, phases):
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=be_rank, args=(name, r, ranks, phases)) for r in range(ranks)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * ranks


logging.disable(logging.WARNING)
warnings.simplefilter("ignore")
warnings.simplefilter("error", latentd.DataWarning)
torch.optim.SGD(Model().parameters())  # The first optimizer imports much of PyTorch.
gc.freeze()
launch("first", 1, [False])
launch("pair", 2, [False, True])
launch("last", 1, [True])
