"""A batch is the user's: it never changes while a view lives, and changing it harms nobody."""

import contextlib
import copy
import ctypes
import gc
import itertools
import pickle
import queue
import re
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import flat, ids, python, write_numbered

import latentd

FRAMEWORKS = pytest.mark.parametrize("framework", ["torch", "numpy"])


def in_a_ring(tensor):
    address = np.asarray(tensor).ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        if start <= address < end:
            return "latentd-ring" in line
    return False


@FRAMEWORKS
def test_a_plain_loop_gets_the_rings_own_memory(numbers, framework):
    loader = numbers.rows(10, framework=framework)
    assert all(in_a_ring(batch["x"]) and in_a_ring(batch["id"]) for batch in loader)
    assert loader.stats()["copies"] == 0


KINDS = {
    "rows": lambda dataset, **options: dataset.rows(32, **options),
    "samples": lambda dataset, **options: dataset.samples(2, pad=["id", "x"], **options),
    "packs": lambda dataset, **options: dataset.packs(20, **options),
}


@FRAMEWORKS
@pytest.mark.parametrize("kind", KINDS)
def test_ids_layouts_and_narrow_fields_keep_no_batch(cache, kind, framework):
    def small_parts(batch):
        if kind == "rows":
            return [batch["id"], batch.sample_ids, batch.positions]
        layouts = [batch.lengths, batch.cu_seqlens, batch.position_ids, batch.loss_mask]
        return [batch["id"], batch.sample_ids, *(layout["x"] for layout in layouts)]

    loader = KINDS[kind](write_numbered(cache, width=64), framework=framework)
    expected = [[part.tolist() for part in small_parts(batch)] for batch in loader]
    loader.set_epoch(0)
    kept = [small_parts(batch) for batch in loader]
    assert loader.stats()["copies"] == 0
    loader.close()
    assert not any(map(in_a_ring, kept[0]))
    assert [[part.tolist() for part in parts] for parts in kept] == expected


@FRAMEWORKS
def test_a_narrow_field_too_large_to_copy_from_the_ring_keeps_no_copied_batch(cache, framework):
    class Heap(ctypes.Structure):  # mallinfo2()
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    def allocated():
        counts = mallinfo().counts
        return counts[4] + counts[7]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    with cache.writer("d") as writer:
        writer.add({"wide": np.ones((40, 1 << 15), np.float32), "narrow": np.ones((40, 1 << 10))})
    loader, before = cache.dataset("d").rows(40, framework=framework), allocated()
    kept = [batch["narrow"] for _ in range(40) for batch in loader]
    assert in_a_ring(kept[0])
    assert loader.stats()["copies"] >= 20
    assert 0 < allocated() - before < 2 * sum(field.nbytes for field in kept)
    assert all(field.sum() == 40 << 10 for field in kept)


@FRAMEWORKS
def test_views_of_many_batches_never_change_or_stall(daemon, cache, numbers, framework):
    loader = numbers.rows(10, framework=framework)
    rng = np.random.default_rng(0)
    kept = []
    for epoch in range(6):
        for batch in loader:
            kept.append((batch["x"][2:5, 0], batch["id"][2:5].tolist()))
            if rng.random() < 0.4:
                kept.pop(rng.integers(len(kept)))
            if rng.random() < 0.02:
                loader.seek(int(rng.integers(50, 100)))
        if epoch == 3:
            daemon.restart()
    assert loader.stats()["copies"] > 0
    cache.close()
    daemon.stop()
    del loader, batch
    gc.collect()
    assert all(view.tolist() == expected for view, expected in kept)


def test_slots_are_lent_again_once_their_views_die(numbers):
    loader = numbers.rows(10)
    list(loader)
    copies = loader.stats()["copies"]
    assert len(ids(loader)) == 100
    assert loader.stats()["copies"] == copies > 0


def test_a_ring_is_unmapped_with_its_last_view(numbers):
    gc.collect()
    before = Path("/proc/self/maps").read_text().count("latentd-ring")
    with numbers.rows(10) as loader:
        view = next(iter(loader))["x"][0]
    assert Path("/proc/self/maps").read_text().count("latentd-ring") == before + 1
    del view
    assert Path("/proc/self/maps").read_text().count("latentd-ring") == before


@FRAMEWORKS
def test_writing_to_a_batch_affects_nobody(cache, numbers, framework):
    vandal, witness = numbers.rows(10, framework=framework), numbers.rows(10, framework=framework)
    for _ in range(2):
        for mine, theirs in zip(vandal, witness, strict=True):
            assert mine["x"][:, 0].tolist() == mine["id"].tolist()
            for tensor in (mine["x"], mine["id"], mine.sample_ids):
                tensor[:] = -1
            assert theirs["x"][:, 0].tolist() == theirs["id"].tolist()
    assert cache.verify("numbers")["ok"]


def test_autograd_keeps_a_batch_alive(numbers):
    weight = torch.ones(8, requires_grad=True)
    loss = sum((batch["x"] @ weight).sum() for batch in numbers.rows(10))
    loss.backward()
    assert weight.grad.tolist() == [sum(range(1000))] * 8


def test_batches_may_die_on_other_threads(numbers):
    handed, seen = queue.Queue(8), []

    def consume():
        while (batch := handed.get()) is not None:
            seen.append(batch["x"][:, 0].long().tolist())

    thread = threading.Thread(target=consume)
    thread.start()
    for batch in numbers.rows(5):
        handed.put(batch)
    handed.put(None)
    thread.join()
    assert sorted(flat(seen)) == list(range(1000))


def test_copies_keep_the_attributes_and_rebuilt_batches_explain(numbers):
    batch = next(iter(numbers.rows(10)))
    for twin in (pickle.loads(pickle.dumps(batch)), copy.copy(batch), copy.deepcopy(batch)):
        assert torch.equal(twin["x"], batch["x"])
        assert (twin.valid, twin.sample_ids.tolist()) == (10, (batch["id"] // 10).tolist())
    with pytest.raises(AttributeError, match=r"'sample_ids'.*with_info=True"):
        _ = type(batch)(batch.items()).sample_ids


@pytest.mark.parametrize("framework", ["torch", "numpy"])
@pytest.mark.parametrize(("kind", "size"), [("rows", 10), ("samples", 2), ("packs", 30)])
def test_a_loader_unpickles_by_its_released_names(numbers, kind, size, framework):
    loader = getattr(numbers, kind)(size, framework=framework)
    expected = next(iter(loader))["id"].tolist()
    loader.seek(0)
    del vars(loader._stream.request)["on_new_data"]
    # Protocol 2 has the modules' names as lines of text.
    old, count = re.subn(rb"latentd\._loader\._", b"latentd._", pickle.dumps(loader, 2))
    assert count == 4
    assert next(iter(pickle.loads(old)))["id"].tolist() == expected


def test_a_partitioned_loader_unpickles_as_it_was_released(numbers):
    loader = numbers.rows(10, partitioned=True)
    state, parts = loader.state_dict(), vars(loader._partitions)
    parts["shares"] = parts.pop("own")
    del parts["saved"]
    assert pickle.loads(pickle.dumps(loader)).state_dict() == state


def test_a_process_may_exit_holding_batches(daemon, numbers):
    code = """
import sys, latentd
batches = iter(latentd.connect(sys.argv[1]).dataset("numbers").rows(10))
kept = [next(batches) for _ in range(50)]
"""
    assert python(code, daemon.socket).stderr == ""


def test_a_batch_that_could_not_be_made_comes_again(numbers, monkeypatch):
    expected, wrap, calls = ids(numbers.rows(10)), torch._C._from_dlpack, itertools.count()

    def sometimes_fails(capsule):
        if next(calls) % 7 == 0:
            raise MemoryError
        return wrap(capsule)

    monkeypatch.setattr(torch._C, "_from_dlpack", sometimes_fails)
    batches, seen = iter(numbers.rows(10)), []
    while len(seen) < len(expected):
        with contextlib.suppress(MemoryError):
            seen.append(next(batches)["id"].tolist())
    assert seen == expected


def test_threads_may_share_an_iterator_while_another_saves_and_closes(numbers):
    loader, seen = numbers.rows(1), []
    batches = iter(loader)

    def consume():
        with contextlib.suppress(latentd.UsageError):
            for batch in batches:
                seen.append((batch.step, batch["id"].item()))
                time.sleep(0)

    threads = [threading.Thread(target=consume) for _ in range(3)]
    for thread in threads:
        thread.start()
    while len(seen) < 600:
        loader.state_dict()
    loader.close()
    for thread in threads:
        thread.join()
    assert sorted(seen) == list(enumerate(flat(ids(numbers.rows(1)))))[: len(seen)]


def test_a_dropped_loader_frees_its_ring_at_once(cache, numbers):
    for _ in itertools.islice(numbers.rows(10), 5):
        assert cache.status()["memory"]["used_bytes"] > 0
    assert cache.status()["memory"]["used_bytes"] == 0
