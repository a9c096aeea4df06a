"""Training frameworks, DataLoader, fork and spawn."""

import multiprocessing
import os
import pickle

import pytest
from support import JOBS, ids, job_environment, job_results, joined, numbered_sample, torchrun
from torch.utils.data import DataLoader, IterableDataset

import latentd


@pytest.mark.parametrize("framework", ["accelerate", "transformers", "lightning"])
def test_two_ranks_train_save_and_resume_on_the_right_rows(daemon, numbers, tmp_path, framework):
    loader = numbers.rows(100, seed=5)
    expected = ids(loader) + ids(loader) + ids(loader)
    torchrun(
        2, JOBS / "frameworks.py", tmp_path, framework, env=job_environment(daemon), cwd=tmp_path
    )
    ranks = job_results(tmp_path, 2)
    assert len(ranks[0]["runs"]) >= 4
    for (step, first), (_, second) in zip(ranks[0]["runs"], ranks[1]["runs"], strict=True):
        assert joined([first["seen"], second["seen"]]) == expected[step:], f"from step {step}"
        assert first["weights"] == pytest.approx(ranks[0]["runs"][0][1]["weights"], rel=1e-5)
        if framework == "transformers":
            assert first["evaluations"][0] == first["evaluations"][1] > 0
    if framework != "lightning":
        assert all("would shard it again" in rank["misuse"] for rank in ranks)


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
