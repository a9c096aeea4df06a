"""Mock data, FLOPs, and the commands that preview and measure a loader."""

import json

import numpy as np
import pytest
import torch
from clips import on_mesh, tokens_of, write_clips, write_texts
from support import flip_byte_after, latentctl, same_bits, stop_embedded

import latentd

FLOPS = {"wan2.1-14b": 6_184_088_780_144_640, "wan2.1-1.3b": 1_067_115_016_617_984}


def flops(*arguments):
    return json.loads(latentctl("--socket", "/nonexistent", "flops", *arguments, "--json").stdout)


@pytest.mark.parametrize("model", FLOPS)
def test_the_default_wan_sample_has_the_reference_tokens_and_flops(cache, model):
    report = flops("--model", model, "--latent", "24x104x60")
    assert (report["seq_len"], report["train_flops"]) == (37440, FLOPS[model])
    pack = next(iter(cache.mock("wan", "wan").packs()))
    assert {name: tuple(value.shape) for name, value in pack.items()} == {
        "video_latents": (37440, 64),
        "context_embeddings": (512, 4096),
    }
    assert pack.grid_sizes["video_latents"].tolist() == [[24, 52, 30]]
    assert latentd.wan_flops(pack, model) == latentd.wan_flops(37440, model) == FLOPS[model]


def test_flops_equal_pytorchs_count_for_a_real_wan_transformer():
    from diffusers import WanTransformer3DModel
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    hidden, sizes = 48, {"ffn": 80, "layers": 3, "text_width": 40}
    model = WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=24,
        ffn_dim=80,
        num_layers=3,
        text_dim=40,
        freq_dim=16,
    )
    shapes = [((3, 8, 12), 11), ((1, 6, 4), 5)]
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        for latent, text in shapes:
            inputs = (
                torch.randn(1, 16, *latent, requires_grad=True),
                torch.randn(1, text, 40, requires_grad=True),
            )
            model(inputs[0], torch.tensor([500]), inputs[1]).sample.sum().backward()
    # The formula leaves out the timestep's three layers, which run once for each sample. The first
    # of them needs no gradient for its input.
    timestep = 2 * hidden * (2 * 16 + 3 * hidden + 3 * 6 * hidden)
    ours = latentd.wan_flops([72, 6], text=[11, 5], hidden=hidden, **sizes)
    assert counter.get_total_flops() == ours + len(shapes) * timestep


def test_flops_count_packs_padding_and_speed(cache):
    sizes = [
        "--hidden=64",
        "--ffn=100",
        "--layers=2",
        "--latent=3x6x10",
        "--packed=3",
        "--text-tokens=7",
    ]
    report = flops(
        *sizes, "--context-parallel=4", "--step-time=0.5", "--gpus=8", "--global-batch-size=2"
    )
    assert [report[name] for name in ("seq_len", "seq_len_padded", "text_len")] == [135, 144, 21]
    assert report["train_flops"] > flops(*sizes)["train_flops"]
    assert report["tflops_per_gpu"] == pytest.approx(report["train_flops"] * 2 / 8 / 0.5 / 1e12)
    dataset = cache.mock("wan", latent=(3, 6, 10), packed=3, text_tokens=7, samples=9)
    pack = next(iter(dataset.packs(mesh=latentd.Mesh(context=(1, 4)))))
    assert latentd.wan_flops(pack, hidden=64, ffn=100, layers=2) == report["train_flops"]


@pytest.mark.parametrize(
    ("preset", "speed", "seconds"),
    [("h100", 325.77, 18.98), ("GB200", 899.62, 13.75), ("gb300", 1030.67, 12.0)],
)
def test_presets_have_the_published_speeds(preset, speed, seconds):
    report = flops("--preset", preset, "--step-time", seconds)
    assert report["step_seconds_at_published_speed"] == pytest.approx(seconds, abs=0.005)
    assert report["tflops_per_gpu"] == pytest.approx(speed, rel=1e-3)
    assert f"{speed:.2f} TFLOP/s" in latentctl("flops", "--preset", preset).stdout


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("flops --latent 24x104", 2, "three positive numbers"),
        ("flops --latent 24x104x", 2, "three positive numbers"),
        ("flops --step-time nan", 2, "positive number of seconds"),
        ("flops --packed -1", 2, "whole number"),
        ("flops --width 3", 2, "only mock takes --width"),
        ("flops --latent 24x103x60", 1, "[24, 103, 60] does not divide into patches of [1, 2, 2]"),
        ("flops --model wan3", 1, "the models are wan2.1-1.3b and wan2.1-14b"),
        ("flops --preset a100", 1, "the presets are h100"),
        ("flops --hidden 64", 1, "hidden size, FFN size and layers"),
        ("flops --packed 100000", 1, "more than 2^63"),
        ("mock m --width 8 --packed 2", 1, "width and tokens are for a mock of activations"),
        ("mock m --width 4000000000", 1, "1 byte to 1.0 GiB"),
        ("mock numbers", 1, "is there already"),
        ("plan numbers --max-tokens 5 --pad x", 1, "--max-tokens is not for a loader of samples"),
        ("plan numbers --max-tokens 5", 1, "use --max-tokens=10"),
        ("bench absent", 1, "no dataset 'absent'"),
    ],
)
def test_mistakes_are_explained(daemon, numbers, arguments, code, message):
    result = daemon.ctl(*arguments.split(), "--json")
    assert result.returncode == code
    assert message in json.loads(result.stdout)["error"]


def test_a_huge_mock_takes_no_disk_and_streams_what_it_reads_as(cache, daemon):
    dataset = cache.mock("acts", width=100, tokens=300, samples=2**32)
    assert (len(dataset), dataset.num_rows) == (2**32, 300 * 2**32)
    loader = dataset.rows(64, framework="numpy")
    loader.seek(len(loader) - 1)
    batch = next(iter(loader))
    assert batch.sample_ids.max() > 2**24
    for row, (key, position) in enumerate(zip(batch.sample_ids, batch.positions, strict=True)):
        sample = dataset.read(int(key), "numpy")
        assert all(same_bits(batch[name][row], sample[name][position]) for name in batch)
    assert 2**32 not in dataset
    assert -1 not in dataset
    report = daemon.report("show", "acts")
    assert report["mock"]
    assert report["disk_bytes"] < 100_000
    assert cache.verify("acts")["ok"]


def test_a_mock_is_its_seed_and_sizes(cache, daemon):
    ours = cache.mock(
        "a",
        latent=(2, 8, 12),
        patch=(2, 2, 4),
        packed=3,
        text_tokens=4,
        samples=30,
        seed=5,
        dtype="bf16",
    )
    flags = ["--latent=2x8x12", "--patch=2x2x4", "--packed=3", "--text-tokens=4"]
    flags += ["--samples=30", "--dtype=bfloat16"]
    assert daemon.report("mock", "b", *flags, "--seed=5")["digest"] == ours.digest
    assert daemon.report("mock", "a", *flags, "--seed=5")["version"] == 1
    assert "'seed' is 5 there and 6 here" in daemon.ctl("mock", "a", *flags, "--seed=6").stderr
    assert daemon.report("mock", "c", *flags, "--seed=6")["digest"] != ours.digest
    latents = {key: ours.read(key, "numpy")["video_latents"] for key in ours}
    daemon.restart()
    assert not same_bits(cache.dataset("c").read(0, "numpy")["video_latents"], latents[0])
    for pack in cache.dataset("b").packs(framework="numpy"):
        assert len(pack.sample_keys) == 3
        assert same_bits(
            pack["video_latents"],
            np.concatenate([tokens_of(latents[key], (2, 2, 4)) for key in pack.sample_keys]),
        )
    values = np.stack(list(latents.values())).astype(np.float64).reshape(30, -1)
    assert abs(values.mean()) < 0.02
    assert abs(values.std() - 1) < 0.02
    assert np.abs(np.corrcoef(values) - np.eye(30)).max() < 0.1


def test_a_mock_takes_keys_and_filters_but_no_writes(cache):
    dataset = cache.mock("m", width=4, tokens=6, samples=5)
    token = int(dataset[3]["tokens"][2])
    (batch,) = dataset.rows(
        100, keys=[1, 3], ignore={"tokens": token}, drop_last=False, shuffle=False
    )
    assert batch.sample_ids.tolist() == [1] * 6 + [3] * 5
    assert torch.equal(batch["activations"][8], dataset[3]["activations"][3])
    with pytest.raises(latentd.ConflictError, match="is a mock"):
        cache.fill("m", [9], print)
    with pytest.raises(latentd.InvalidError, match="no views"):
        dataset.select([1])


def test_mock_makes_a_store_where_there_is_none(tmp_path):
    assert "(a mock)" in latentctl("--store", tmp_path / "new", "mock", "m", "--width=8").stdout
    stop_embedded(tmp_path / "new")


def test_plan_says_what_the_loader_will_do_without_reading_payload(cache, daemon):
    clips, texts = write_clips(cache), write_texts(cache, [5, 40, 7, 90, 3, 8, 11, 2])
    flip_byte_after(
        daemon.segments("clips")[0], clips.read("clip-000", "numpy")["latent"].tobytes()
    )
    with pytest.warns(latentd.DataWarning):
        loaders = {
            "clips --pad text --ranks 2 --batch-size 6": on_mesh(
                clips.samples, 2, batch_size=6, pad=["text"]
            )[0],
            "texts --max-tokens 20 --skip-oversize --packs-per-step 2": texts.packs(
                20, oversize="skip", packs_per_step=2
            ),
            "clips --max-tokens 64 --patch 1x2x2 --padded --balance attention": clips.packs(
                64, patch=(1, 2, 2), padded=True, balance="attention"
            ),
            "texts --batch-size 50 --fields tokens": texts.rows(50, fields=["tokens"]),
        }
    for arguments, loader in loaders.items():
        assert daemon.report("plan", *arguments.split()) == loader.plan()
    buckets, packs, _, rows = (
        daemon.ctl("plan", *arguments.split()).stdout for arguments in loaders
    )
    assert "1 are smaller than a batch" in buckets
    assert "index [], latent [3, 2, 6, 2], text [any, 5]" in buckets
    assert "90.00%, with 36 tokens" in packs
    assert "2 beyond the budget: 1, 3" in packs
    assert "steps     3 in each epoch" in rows
    assert "left out  16" in rows


def test_bench_turns_its_rate_into_gpus(daemon, numbers):
    report = daemon.report(
        "bench", "numbers", "--batch-size=100", "--seconds=0.1", "--step-time=0.25"
    )
    assert report["bytes_per_second"] == pytest.approx(
        report["batches"] * 100 * 40 / report["seconds"]
    )
    assert report["gpus"] == int(report["batches_per_second"] * 0.25)
    assert (
        "your own --step-time"
        in daemon.ctl("bench", "numbers", "--loader=samples", "--seconds=0.1").stdout
    )
    for preset in (["h100"], ["--preset", "h100"]):
        report = daemon.report("bench", *preset, "--seconds=0.1")
        assert report["bytes_per_second"] / report["batches_per_second"] == pytest.approx(
            (37440 * 64 + 512 * 4096) * 4 / 4
        )
        assert report["gpus"] == pytest.approx(report["batches_per_second"] * 18.983 / 8, abs=1.5)
    assert [entry["name"] for entry in daemon.report("ls")] == ["numbers"]
