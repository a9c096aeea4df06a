"""Training frameworks, DataLoader, fork and spawn."""

import multiprocessing
import os
import pickle
import warnings

import accelerate
import differential
import lightning
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from accelerate.utils import recursively_apply, send_to_device
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import HalfPrecision
from support import ids, numbered_sample, python, write_numbered
from torch.distributed.utils import _apply_to_tensors, _recursive_to
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import latentd

pytestmark = pytest.mark.filterwarnings("error::latentd.DataWarning")


@pytest.fixture
def accelerator():
    yield accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def texts(cache):
    differential.write_datasets(cache)
    return cache.dataset("packs")


META = torch.device("meta")
MOVES = {
    "Lightning": lambda batch: move_data_to_device(batch, META),
    "Accelerate": lambda batch: send_to_device(batch, META),
    "DDP": lambda batch: _recursive_to(batch, META, False)[0],
}
CASTS = {
    "Lightning": HalfPrecision("bf16-true").convert_input,
    "Accelerate": lambda batch: recursively_apply(to_bfloat16, batch),
    "FSDP": lambda batch: _apply_to_tensors(to_bfloat16, ((batch,), {}))[0][0],
    "pytree": lambda batch: tree_map_only(torch.Tensor, to_bfloat16, [batch])[0],
    "DataLoader": lambda batch: to_bfloat16_in_place(torch.utils.data.default_convert(batch)),
}


def to_bfloat16(tensor):
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


def to_bfloat16_in_place(batch):
    batch["x"] = batch["x"].bfloat16()
    return batch


@pytest.mark.parametrize("with_info", [False, True])
def test_batches_keep_their_attributes_through_casts_and_moves(texts, with_info):
    for cast in CASTS.values():
        for move in MOVES.values():
            packs = iter(texts.packs(6, with_info=with_info))
            _, pack = next(packs), next(packs)
            lengths = pack.lengths["x"]
            after = cast(pack)
            assert (after["x"].dtype, pack["x"].dtype) == (torch.bfloat16, torch.float32)
            assert torch.equal(after.position_ids["x"], pack["id"] % 10)
            after = move(after)
            assert (after.step, after.sample_keys) == (1, pack.sample_keys)
            assert after.max_seqlen["x"] == lengths.max()
            tensors = after["x"], after.lengths["x"], after.cu_seqlens["x"]
            assert {tensor.device for tensor in tensors} == {META}
            assert not pack.lengths["x"].is_meta
            with pytest.raises(AttributeError, match="global_mask_sum"):
                _ = after.global_mask_sum


def test_a_batch_of_other_rows_has_no_stale_attributes(numbers):
    cut = recursively_apply(lambda tensor: tensor[:2], next(iter(numbers.rows(10))))
    with pytest.raises(AttributeError, match=r"other shapes.*with_info=True"):
        _ = cut.sample_ids
    informed = next(iter(numbers.rows(10, with_info=True)))
    cut = tree_map_only(torch.Tensor, lambda tensor: tensor[:2], informed)
    assert torch.equal(cut.sample_ids, cut["id"] // 10)


def test_a_dataloader_that_would_batch_again_is_refused(numbers, tmp_path):
    for wrapped in [
        DataLoader(numbers.rows(100)),
        DataLoader(numbers.rows(100), batch_size=2, collate_fn=list),
        DataLoader(numbers.rows(100), batch_size=2, num_workers=1),
    ]:
        with pytest.raises(latentd.UsageError, match=r"DataLoader\(loader, batch_size=None\)"):
            next(iter(wrapped))
    unwrapping = DataLoader(numbers.rows(100), collate_fn=lambda batches: batches[0])
    assert ids(unwrapping) == ids(numbers.rows(100))

    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(differential.Model(), arguments, train_dataset=numbers.rows(100))
    for call in (trainer.train, lambda: trainer.predict(numbers.rows(100))):
        with pytest.raises(latentd.UsageError, match=r"latentd\.hf\.attach"):
            call()
    AcceleratorState._reset_state(reset_partial_state=True)


def test_only_a_prepared_loader_ends_an_accumulation(numbers, accelerator):
    def steps(loader):
        accelerator.step, taken = 0, []
        for batch in loader:
            with accelerator.accumulate():
                taken += [batch.step + 1] * accelerator.sync_gradients
        return taken

    loader = numbers.rows(100)
    assert steps(loader) == [4, 8]
    assert accelerator.prepare(loader) is loader
    assert not isinstance(loader, DataLoader)
    assert steps(loader) == steps(accelerator.prepare(loader)) == [4, 8, 10]
    assert steps(numbers.rows(100)) == [4, 8]
    with pytest.raises(latentd.UsageError, match=r"accelerator.prepare\(loader\)"):
        accelerate.data_loader.prepare_data_loader(loader)


def test_a_prepared_loader_places_its_batches(texts, accelerator, monkeypatch):
    monkeypatch.setattr(accelerate.Accelerator, "device", META)
    placed, left = accelerator.prepare(
        texts.packs(6), texts.packs(6), device_placement=[None, False]
    )
    pack = next(iter(placed))
    assert pack["x"].device == pack.cu_seqlens["x"].device == META
    assert not next(iter(left))["x"].is_meta


def test_skipped_batches_are_not_read(numbers, accelerator):
    reference, loader = numbers.rows(100), accelerator.prepare(numbers.rows(100))
    for skipped in (7, 0, 10, 9):
        before, rest = loader.stats()["batches"], accelerator.skip_first_batches(loader, skipped)
        assert (len(rest), ids(rest)) == (10 - skipped, ids(reference)[skipped:])
        assert loader.stats()["batches"] - before == 10 - skipped
    assert ids(loader) == ids(reference)


@pytest.mark.parametrize("kind", ["rows", "follower"])
@pytest.mark.parametrize("loop", ["the loader's epoch", "set_epoch", "skip"])
def test_a_checkpoint_on_the_last_step_suits_every_loop(
    texts, cache, accelerator, tmp_path, loop, kind
):
    reference = differential.training_loader(cache, kind, framework="numpy")
    loader = accelerator.prepare(differential.training_loader(cache, kind))
    accelerator.register_for_checkpointing(loader)
    for batch in loader:
        with accelerator.accumulate():
            if batch.step == 5:
                accelerator.save_state(tmp_path / "last")
                reference.load_state_dict(loader.state_dict())
    accelerator.load_state(tmp_path / "last")
    if loop == "set_epoch":
        loader.set_epoch(0)
        assert ids(loader) == []
    elif loop == "skip":
        assert ids(accelerator.skip_first_batches(loader, 6)) == []
    assert ids(reference) == []
    assert (loader.epoch, ids(loader)) == (1, ids(reference))


def test_a_short_validation_starts_again_after_a_resume_too(numbers, accelerator, tmp_path):
    held_out = accelerator.prepare(numbers.rows(100, shuffle=False))
    for _ in range(2):
        assert next(iter(held_out)).step == 0
    accelerator.save_state(tmp_path / "saved")
    accelerator.load_state(tmp_path / "saved")
    assert next(iter(held_out)).step == 0


def test_a_follower_keeps_the_batch_that_accelerate_looked_ahead_to(texts, cache, accelerator):
    expected = ids(differential.training_loader(cache, "follower"))
    loader, seen = accelerator.prepare(differential.training_loader(cache, "follower")), []
    for _ in range(3):
        for batch in loader:
            with accelerator.accumulate():
                seen += ids([batch])
            assert loader.step == loader.state_dict()["step"] == len(seen)
            if len(seen) % 2 == 0:
                break
    assert seen == expected


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD([self.weight], 0.1)

    def training_step(self, batch, index):
        self.seen += ids([batch])
        return self.weight * 1

    def validation_step(self, batch, index):
        assert batch.step == index

    def test_step(self, batch, index):
        self.log("id", batch["id"].double().mean(), batch_size=batch.valid)

    def predict_step(self, batch, index):
        return batch.sample_ids


class Validated(ModelCheckpoint):
    """Lightning takes only one `ModelCheckpoint` that saves in every epoch."""


def trainer_in(folder, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", default_root_dir=folder, **quiet, **options)


def test_lightning_tests_predicts_and_overfits(numbers, tmp_path):
    loader = numbers.rows(300, drop_last=False, shuffle=False)
    trainer = trainer_in(tmp_path, precision="64-true")
    assert trainer.test(Module(), loader, verbose=False) == [{"id": pytest.approx(499.5)}]
    assert torch.cat(trainer.predict(Module(), loader)).tolist() == [n // 10 for n in range(1000)]

    trainer_in(tmp_path, overfit_batches=2, max_epochs=2).fit(module := Module(), loader)
    assert module.seen == 2 * ids(numbers.rows(300, shuffle=False))[:2]
    with pytest.raises(latentd.UsageError, match="shuffle=False"):
        trainer_in(tmp_path, overfit_batches=2, max_epochs=2).fit(Module(), numbers.rows(300))


@pytest.mark.parametrize("kind", ["rows", "follower"])
@pytest.mark.parametrize("end", [{"max_epochs": 3}, {"max_steps": 18}], ids=str)
def test_lightning_resumes_from_its_own_checkpoints(texts, cache, tmp_path, kind, end):
    savers = [
        ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2),
        ModelCheckpoint(tmp_path, "end-{step}", save_top_k=-1, save_on_train_epoch_end=True),
        Validated(tmp_path, "validated-{step}", save_top_k=-1, save_on_train_epoch_end=False),
    ]
    end = end | {"val_check_interval": 3}
    held_out = DataLoader(differential.validation_loader(cache), batch_size=None)
    loader, whole = differential.training_loader(cache, kind), Module()
    trainer_in(tmp_path, callbacks=savers, **end).fit(whole, loader, held_out)
    loader = differential.training_loader(cache, kind)
    assert whole.seen == ids(loader) + ids(loader) + ids(loader)
    for name in ["step=6", "step=8", "end-step=6", "validated-step=3", "validated-step=6"]:
        loader, module = differential.training_loader(cache, kind), Module()
        trainer = trainer_in(tmp_path, enable_checkpointing=False, **end)
        trainer.fit(module, loader, held_out, ckpt_path=tmp_path / f"{name}.ckpt")
        assert module.seen == whole.seen[int(name[-1]) :], name


@pytest.mark.parametrize("on_new_data", ["keep", "next_epoch"])
def test_lightning_and_torchdata_resume_on_the_saved_version(cache, tmp_path, on_new_data):
    old = write_numbered(cache, keys=range(10))
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=3)
    trainer_in(tmp_path, callbacks=[saver], max_epochs=2).fit(whole := Module(), old.rows(20))
    first = StatefulDataLoader(old.rows(20), batch_size=None, num_workers=1)
    next(iter(first))
    with cache.writer("numbers") as writer:
        for key in range(4):
            writer.remove(key)
    new = cache.dataset("numbers")
    later = (old if on_new_data == "keep" else new).rows(20)
    later.set_epoch(1)
    expected = whole.seen[:5] + ids(later)

    trainer = trainer_in(tmp_path, enable_checkpointing=False, max_epochs=2)
    trainer.fit(
        module := Module(),
        new.rows(20, on_new_data=on_new_data),
        ckpt_path=tmp_path / "step=3.ckpt",
    )
    assert module.seen == expected[3:]
    second = StatefulDataLoader(
        loader := new.rows(20, on_new_data=on_new_data), batch_size=None, num_workers=1
    )
    second.load_state_dict(first.state_dict())
    assert ids(second) + ids(second) == expected[1:]
    assert (loader.epoch, loader.dataset.digest) == (1, later.dataset.digest)


def test_fabric_goes_on_from_a_loaded_state(numbers):
    reference, loader = numbers.rows(100), numbers.rows(100)
    reference.set_epoch(2)
    reference.seek(3)
    loader.load_state_dict(reference.state_dict())
    wrapped = lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)
    assert ids(wrapped) == ids(reference)
    assert next(iter(wrapped)).epoch == 3
    reference.set_epoch(4)
    assert ids(wrapped) == ids(reference)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_torchdata_resumes_around_an_epochs_end(numbers, options):
    def stateful():
        return StatefulDataLoader(numbers.rows(500), batch_size=None, **options)

    reference, first = numbers.rows(500), stateful()
    epochs = [ids(reference) for _ in range(3)]
    assert ids(first) == epochs[0]
    states = [first.state_dict()]
    batches = iter(first)
    states.append(first.state_dict())
    assert ids(batches) == epochs[1]
    for state in states:
        second = stateful()
        second.load_state_dict(state)
        assert [ids(second), ids(second)] == epochs[1:]


def test_a_loader_imports_no_framework_but_pytorch(daemon, numbers):
    code = """
import sys, latentd
dataset = latentd.connect(socket=sys.argv[1]).dataset("numbers")
frameworks = {"torch", "accelerate", "lightning", "torchdata", "transformers"}
for framework in ("numpy", "torch"):
    list(dataset.rows(500, framework=framework))
    print(sorted(frameworks & sys.modules.keys()))
"""
    assert python(code, daemon.socket).stdout.splitlines() == ["[]", "['torch']"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"},
    ],
    ids=str,
)
def test_a_dataloader_serves_each_batch_once_in_every_epoch(numbers, options):
    reference, loader = numbers.rows(100), numbers.rows(100)
    epochs = [ids(reference) for _ in range(3)]
    assert isinstance(loader, IterableDataset)
    wrapped = DataLoader(loader, batch_size=None, **options)
    assert [ids(wrapped), ids(wrapped)] == epochs[:2]

    batches = iter(wrapped)
    taken = [next(batches) for _ in range(3)]
    assert ids(taken) == epochs[2][:3]
    assert taken[0].sample_ids.tolist() == (taken[0]["id"] // 10).tolist()
    if options:
        with pytest.raises(latentd.UsageError, match="read ahead"):
            loader.state_dict()
    state = loader.state_dict(step=3)
    list(batches)

    loader.set_epoch(1)
    assert ids(wrapped) == epochs[1]
    loader.load_state_dict(state)
    assert ids(wrapped) == epochs[2][3:]
    assert ids(wrapped) == ids(reference)


def use_in_child(cache, loader, results):
    with cache.writer("child") as writer:
        writer.add(numbered_sample(0))
    warnings.filterwarnings("ignore", "this pass starts epoch 0 again")
    results.put([ids(loader), loader.dataset[3]["id"].tolist()])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_reconnects_and_the_parent_is_unharmed(cache, numbers, method):
    expected, loader = ids(numbers.rows(10)), numbers.rows(10, framework="numpy")
    batches = iter(loader)
    held = [next(batches) for _ in range(3)]
    numbers[0]
    context = multiprocessing.get_context(method)
    results = context.SimpleQueue()
    child = context.Process(target=use_in_child, args=(cache, loader, results))
    child.start()
    assert results.get() == [expected, list(range(30, 40))]
    child.join()
    assert child.exitcode == 0
    assert ids(held) + ids(batches) == expected
    assert (cache.dataset("child").keys(), loader.stats()["reconnections"]) == ([0], 0)


def test_a_forked_child_cannot_use_or_spoil_writers_and_batches(cache, numbers):
    batches = iter(numbers.rows(10))
    held = next(batches)
    before = held["id"].tolist()
    with cache.writer("d") as writer:
        writer.add(numbered_sample(0))
        if (child := os.fork()) == 0:
            code = 1
            try:
                writer.add(numbered_sample(1))
            except latentd.UsageError as error:
                del held
                cache.close()
                code = "after fork" not in str(error)
            finally:
                os._exit(code)
        assert os.waitpid(child, 0)[1] == 0
        with pytest.raises(latentd.UsageError, match="another process"):
            pickle.dumps(writer)
        writer.add(numbered_sample(2))
    assert len(ids(batches)) == 99
    assert held["id"].tolist() == before
    assert cache.dataset("d")[1]["id"][0] == 20


def test_a_child_that_moves_its_loader_does_not_move_the_parents_workers(numbers):
    loader = numbers.rows(100)
    child = multiprocessing.get_context("fork").Process(target=loader.set_epoch, args=[7])
    child.start()
    child.join()
    assert child.exitcode == 0
    assert ids(DataLoader(loader, batch_size=None, num_workers=1)) == ids(numbers.rows(100))
