"""Loaders and writers on a GPU. test_devices.py also runs these on the driver's double."""

import gc
import itertools
import os
import threading

import gpu_double
import pytest
import torch
from clips import write_clips
from support import python, write_numbered

import latentd

DOUBLE = gpu_double.install() if gpu_double.VARIABLE in os.environ else None
DEVICE = "cpu" if DOUBLE else "cuda"
pytestmark = pytest.mark.skipif(
    not DOUBLE and not torch.cuda.is_available(), reason="there is no GPU"
)
only_double = pytest.mark.skipif(not DOUBLE, reason="only the double can be told what to do")
real_gpu = pytest.mark.skipif(bool(DOUBLE), reason="the double cannot show this")


@pytest.fixture(autouse=True)
def second_rank(monkeypatch):
    """On the double, "cuda" is GPU 1, and nothing has called `set_device`."""
    if DOUBLE:
        monkeypatch.setenv("LOCAL_RANK", "1")
        DOUBLE.reset()


def on_gpu(tensor):
    return tensor.clone().as_subclass(gpu_double.OnGpu) if DOUBLE else tensor.cuda()


def require_equal(ours, host):
    assert ours.keys() == host.keys()
    for name, value in ours.items():
        if isinstance(value, torch.Tensor):
            assert (value.device.type, value.dtype) == (DEVICE, host[name].dtype)
            assert torch.equal(value.cpu(), host[name])
        else:
            assert value == host[name]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("rows", {"batch_size": 7, "fields": ["text"], "drop_last": False}),
        ("samples", {"batch_size": 3, "pad": ["text"], "dtype": torch.bfloat16}),
        ("packs", {"max_tokens": 40, "patch": (1, 2, 2), "dtype": torch.float32}),
        ("packs", {"max_tokens": 9, "by": "text", "fields": ["text", "index"], "padded": True}),
    ],
)
def test_batches_equal_those_on_the_host_however_long_they_are_kept(cache, kind, options):
    make = getattr(write_clips(cache), kind)
    loader, plain = make(device="cuda", **options), make(**options)
    kept = [batch for _ in range(3) for batch in loader]
    assert (loader.stats()["path"], loader.stats()["copies"]) == ("pinned", 0)
    assert [stream["path"] for stream in cache.status()["streams"]] == ["pinned", "host"]
    loader.close()
    for ours, host in zip(kept, [batch for _ in range(3) for batch in plain], strict=True):
        require_equal(ours, host)
        assert torch.equal(ours.sample_ids, host.sample_ids)
        for name in ("cu_seqlens", "max_seqlen", "position_ids", "loss_mask") * (kind != "rows"):
            require_equal(getattr(ours, name), getattr(host, name))


@only_double
@pytest.mark.parametrize("in_use", [[], [1], [0], [1, 0]])
def test_another_gpu_than_the_current_one_waits_for_its_copies(numbers, monkeypatch, in_use):
    monkeypatch.setattr(DOUBLE.controls, "copy_delay_ms", 60000)  # Only a wait ends a copy.
    for index in in_use:
        with torch.cuda.device(index):
            pass
    with numbers.rows(100, device="cuda:1") as loader:
        for ours, host in zip(loader, numbers.rows(100), strict=True):
            require_equal(ours, host)
            assert torch.cuda.current_device() == 0
    assert DOUBLE.has_context(0) == (0 in in_use)


@only_double
def test_the_host_stops_four_batches_ahead_of_the_gpu(numbers, monkeypatch):
    stream, expected = torch.cuda.Stream(1), list(numbers.rows(100))
    monkeypatch.setattr(DOUBLE.controls, "held", stream.cuda_stream)
    with torch.cuda.device(1), torch.cuda.stream(stream):
        batches = iter(numbers.rows(100, device="cuda"))
        taken = list(itertools.islice(batches, 4))
        threading.Timer(0.3, setattr, [DOUBLE.controls, "held", None]).start()
        taken.append(next(batches))
        assert DOUBLE.controls.held is None
        taken.extend(batches)
    for ours, host in zip(taken, expected, strict=True):
        require_equal(ours, host)


def test_batches_copied_ahead_give_way_to_new_data(cache, numbers):
    grown = write_numbered(cache, keys=range(100, 130))
    ours, host = (grown.rows(100, device=d, on_new_data="next_epoch") for d in ("cuda", None))
    for loader in (ours, host):
        loader.load_state_dict(numbers.rows(100).state_dict(step=7))
    for batches in zip(*(itertools.chain(each, each) for each in (ours, host)), strict=True):
        require_equal(*batches)
    assert ours.stats()["batches"] == 3 + 13


@pytest.mark.parametrize("padded", [False, True])
def test_the_posterior_does_not_wait_for_the_gpu(cache, padded):
    options = {"max_tokens": 40, "patch": (1, 2, 2), "padded": padded, "with_info": True}
    dataset = write_clips(cache, channels=6)
    for ours, host in zip(
        dataset.packs(device="cuda", **options), dataset.packs(**options), strict=True
    ):
        if DOUBLE:  # Here a look at the device is no error, so it is made to mislead.
            for name in ("lengths", "cu_seqlens_padded", "position_ids", "grid_sizes"):
                getattr(ours, name)["latent"].zero_()
        else:
            torch.cuda.set_sync_debug_mode("error")
        try:
            drawn = latentd.sample_posterior(dict(ours), "latent")
        finally:
            if not DOUBLE:
                torch.cuda.set_sync_debug_mode("default")
        torch.testing.assert_close(drawn.cpu(), latentd.sample_posterior(host, "latent"))


def test_a_follower_ends_with_its_dataset_and_a_mixture_is_served(cache):
    numbers = write_numbered(cache)
    with cache.writer("numbers") as writer:
        writer.finish()
    mixture = latentd.mix([(numbers, 1), (numbers.select([3]), 1)])
    for source, options in [(numbers, {"follow": True, "window": 2000}), (mixture, {})]:
        loader, plain = source.rows(24, device="cuda", **options), source.rows(24, **options)
        for _ in range(2):
            for ours, host in zip(list(loader), list(plain), strict=True):
                require_equal(ours, host)
        assert (loader.epoch, loader.dropped) == (2, plain.dropped)


def test_a_widening_cast_follows_the_copy_and_a_narrowing_one_comes_before(cache):
    values = torch.randn(64, 32)
    fields = {
        "narrow": values.to(torch.float8_e4m3fn),
        "wide": values.double(),
        "none": values[:, :0],
    }
    with cache.writer("d") as writer:
        writer.add(fields)
    loader = cache.dataset("d").rows(64, shuffle=False, device="cuda", dtype=torch.float32)
    require_equal(next(iter(loader)), {name: value.float() for name, value in fields.items()})
    assert loader.stats()["bytes"] == values.numel() * (1 + 4)


def test_a_state_counts_only_the_batches_that_were_taken(numbers, daemon):
    expected = [batch["id"].tolist() for batch in numbers.rows(20)]
    loader = numbers.rows(20, device="cuda")
    taken = [batch["id"].tolist() for batch in itertools.islice(loader, 9)]
    state = loader.state_dict()
    loader.seek(40)
    assert next(iter(loader))["id"].tolist() == expected[40]
    loader.load_state_dict(state)
    daemon.restart()
    assert taken + [batch["id"].tolist() for batch in loader] == expected
    assert loader.stats()["path"] == "pinned"


def test_a_batch_that_was_copied_during_an_evaluation_can_be_trained_on(numbers):
    batches, weight = (
        iter(numbers.rows(4, device="cuda")),
        torch.ones(8, device=DEVICE, requires_grad=True),
    )
    with torch.inference_mode():
        for _ in range(20):
            next(batches)
    batch = next(batches)
    loss = (batch["x"] * weight).sum()
    batch["id"].zero_()
    loss.backward()
    assert torch.equal(weight.grad, batch["x"].sum(0))


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("first", range(1, 8))
def test_a_failed_allocation_loses_no_batch(numbers, monkeypatch, error, first):
    calls, empty = itertools.count(1), latentd._tensors._cuda.Device.empty

    def failing(*arguments):
        if next(calls) in (first, first + 1):
            raise error
        return empty(*arguments)

    monkeypatch.setattr(latentd._tensors._cuda.Device, "empty", failing)
    batches, seen, failures = iter(numbers.rows(100, device="cuda")), [], 0
    while len(seen) < 10:
        try:
            seen.append(next(batches)["id"].tolist())
        except error:
            failures += 1
    assert seen == [batch["id"].tolist() for batch in numbers.rows(100)]
    assert failures <= 2
    assert failures or error is not KeyboardInterrupt


@only_double
def test_batches_arrive_if_the_ring_cannot_be_locked_and_it_says_so(numbers, daemon, monkeypatch):
    monkeypatch.setattr(DOUBLE.controls, "refuses_to_pin", True)
    with pytest.warns(RuntimeWarning, match="will be slow: cuMemHostRegister failed"):
        loader = numbers.rows(100, device="cuda")
    for ours, host in zip(loader, numbers.rows(100), strict=True):
        require_equal(ours, host)
    assert loader.stats()["path"] == "pageable"
    assert "pageable" in daemon.ctl("status").stdout


def test_workers_are_refused(numbers):
    with pytest.raises(latentd.UsageError, match="num_workers=0"):
        next(iter(torch.utils.data.DataLoader(numbers.rows(4, device="cuda"), None, num_workers=1)))


def test_a_writer_takes_gpu_tensors_as_they_were_and_stores_them_a_call_later(cache):
    x, ids, mask = (
        on_gpu(torch.zeros(2, 10, 8)),
        torch.zeros(2, 10, dtype=torch.int64),
        on_gpu(torch.ones(2, 10)),
    )
    with cache.writer("d") as writer:
        for first in range(0, 100, 2):
            ids.copy_(torch.arange(first * 10, first * 10 + 20).view(2, 10))
            x.copy_(ids[..., None].expand(2, 10, 8))
            assert writer.add_batch({"x": x, "id": ids}, mask=mask) == [first, first + 1]
            assert not DOUBLE or DOUBLE.downloads == 2
    assert not DOUBLE or list(DOUBLE.contexts) == [1]
    assert cache.dataset("d").digest == write_numbered(cache).digest


def test_the_next_call_names_a_refused_write_and_a_dropped_writer_keeps_its_last(cache):
    writer, meta = cache.writer("d"), {"n": 1}
    writer.add({"x": on_gpu(torch.tensor([float("nan")]))}, "bad")
    with pytest.raises(latentd.InvalidError, match=r"keys \['bad'\] from the GPU is refused.*NaN"):
        writer.add({"x": on_gpu(torch.ones(1))}, "lost")
    writer.add({"x": on_gpu(torch.ones(1))}, "good", meta)
    meta["n"] = 2
    del writer
    cache.writer("d").commit()
    assert (cache.dataset("d").keys(), cache.dataset("d").meta("good")) == (["good"], {"n": 1})

    cycle = [cache.writer("d")]
    cycle[0].add({"x": on_gpu(torch.ones(1))}, "in a cycle")
    cycle.append(cycle)
    del cycle
    gc.collect()
    cache.writer("d").commit()
    assert "in a cycle" in cache.dataset("d")


def test_a_fill_downloads_one_call_during_the_next_and_keeps_it_if_that_raises(cache):
    buffer, encoded, failing = on_gpu(torch.zeros(3, 10, 8)), [], [40]

    def encode(keys):
        assert not DOUBLE or DOUBLE.downloads == (0 if keys[0] == (0 if failing else 39) else 3)
        if set(keys) & set(failing):
            raise OSError
        encoded.extend(keys)
        ids = [torch.arange(key * 10, key * 10 + 10) for key in keys]
        buffer[: len(keys)].copy_(torch.stack(ids)[..., None].expand(-1, 10, 8))
        return [{"x": x, "id": row} for x, row in zip(buffer, ids, strict=False)]

    with pytest.raises(latentd.EncodeError, match="OSError"):
        cache.fill("d", range(100), encode, batch_size=3)
    failing.clear()
    assert cache.fill("d", range(100), encode, batch_size=3).digest == write_numbered(cache).digest
    assert encoded == list(range(100))


@real_gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_the_host_runs_ahead_of_slow_steps_that_still_see_their_batches(cache, own_stream):
    dataset = cache.mock("m", width=4096, samples=256)
    expected = [batch["activations"].view(torch.int16).sum().item() for batch in dataset.rows(4096)]
    loader = dataset.rows(4096, device="cuda")  # Closing it unlocks its ring, which may wait.
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else torch.cuda.default_stream()):
        # The first use of each kernel, and of more memory, may make the host wait.
        for warming in (True, False):
            torch.cuda._sleep(10**9 if warming else 6 * 10**9)
            slept, sums = torch.cuda.current_stream().record_event(), []
            for batch in loader:
                sums.append(batch["activations"].view(torch.int16).sum())
                assert warming or slept.query() == (len(sums) > 4)
            assert torch.stack(sums).tolist() == expected


@pytest.mark.skipif(bool(DOUBLE) or torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_a_loader_for_the_second_gpu_leaves_the_first_alone(numbers, daemon):
    code = """
import sys, torch, latentd
dataset = latentd.connect(sys.argv[1]).dataset("numbers")
for ours, host in zip(dataset.rows(100, device="cuda:1"), dataset.rows(100), strict=True):
    assert torch.equal(ours["x"].cpu(), host["x"])
print(torch._C._cuda_hasPrimaryContext(0))
"""
    assert python(code, daemon.socket).stdout.split()[-1] == "False"


@real_gpu
def test_connecting_starts_no_cuda_and_nccl_gives_dtensors(numbers, daemon, tmp_path):
    code = """
import sys, torch, latentd
from torch.distributed.device_mesh import init_device_mesh
dataset = latentd.connect(sys.argv[1]).dataset("numbers")
expected = next(iter(dataset.rows(8)))["x"]
assert not torch.cuda.is_initialized()
torch.distributed.init_process_group("nccl", "file://" + sys.argv[2], rank=0, world_size=1)
mesh = init_device_mesh("cuda", (1, 1), mesh_dim_names=("dp", "tp"))
loader = dataset.rows(8, mesh=mesh, device="cuda", dtensor=True, replicas="broadcast")
print(torch.equal(next(iter(loader))["x"].full_tensor().cpu(), expected))
torch.distributed.destroy_process_group()
"""
    assert python(code, daemon.socket, tmp_path / "meeting").stdout.split()[-1] == "True"
