"""The manual's examples, as they stand: Python, latentctl, C, configurations and links.

A page's examples run in order, in one namespace. What they take for granted comes from the function
here that has the page's name. Lines that install things or drive systemd are left to tests/system.
"""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
import trainers
from support import PROGRAMS, ROOT, run, stop_embedded
from torch.distributed.device_mesh import init_device_mesh

import latentd

PAGES = sorted((ROOT / "docs").glob("*.md"))
# Each of these is one whole program, from an empty folder to a resumed run.
GUIDES = [ROOT / f"docs/{name}.md" for name in ("autoencoders", "drafts", "video", "finetuning")]
JAX = ROOT / "docs/jax.md"  # jax_in_one_process.py runs it.
# Accounts and folders that a test machine lacks, and its lack of GPUs.
STAND_INS = {"@lab": "@60100", "carol": "60003", "bob": "60002", "/mnt/transfer": "transfer"}
WITHOUT_GPU = {'"cuda"': '"cpu"', "(2, 4)": "(1, 1)"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def adapted(text):
    for old, new in (STAND_INS | WITHOUT_GPU).items():
        text = text.replace(old, new)
    return text


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    parts = [part.partition("#")[0].strip() for line in lines for part in line.split("&&")]
    return [part for part in parts if part.startswith("latentctl ")]


def write_acts(cache, name, samples=40):
    with cache.writer(name) as writer:
        tokens = torch.randint(50257, (samples, 128))
        writer.add_batch({"resid": torch.randn(samples, 128, 8), "tokens": tokens})
    return cache.dataset(name)


def write_clips(cache):
    with cache.writer("clips") as writer:
        for length in range(1, 33):
            fields = {"latent": torch.randn(4, 2, 4, 4), "text": torch.randn(length, 8)}
            writer.add(fields | {"moments": torch.randn(8, 2, 4, 4)})
    with cache.writer("texts") as writer:
        for length in range(1, 33):
            tokens = torch.arange(100 * length)
            writer.add({"tokens": tokens, "predicted": tokens > 10})


def writing(cache):
    ids = torch.randint(50257, (32, 16))
    return {"acts": torch.randn(32, 16, 8), "ids": ids, "attention_mask": ids > 1000}


def filling(cache):
    from diffusers import AutoencoderKLCogVideoX

    torch.save(torch.randn(1, 3, 1, 16, 16), path := Path("a.pt"))
    vae = AutoencoderKLCogVideoX(block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=2)
    return {"vae": vae, "read": torch.load, "paths": [path], "captions": {path: "a cat"}}


def capture(cache):
    Path("corpus.txt").write_text("The cat sat on the mat.\n" * 20)


def importing(cache):
    os.makedirs("activations/gpt2")
    np.save("activations/gpt2/0.npy", np.ones((4, 8)))


def loading(cache):
    return {"dataset": write_acts(cache, "gpt2")}


def access(cache):
    write_acts(cache, "gpt2")


def mixtures(cache):
    write_acts(cache, "web")
    write_acts(cache, "code")


def samples(cache):
    write_clips(cache)
    weight = torch.nn.Parameter(torch.ones(()))
    clips, texts = cache.dataset("clips"), cache.dataset("texts")
    return {
        "dataset": SimpleNamespace(samples=clips.samples, packs=texts.packs),
        "model": lambda tokens, offsets, positions: weight * (tokens - positions),
        "optimizer": torch.optim.SGD([weight], lr=0.1),
    }


def distributed(cache):
    return gpu(cache)


def gpu(cache):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return loading(cache) | {"init_device_mesh": init_device_mesh}


def transformers(cache):
    return {"tokenizer": trainers.tokenizer()}


def operating(cache):
    write_acts(cache, "acts")
    write_clips(cache)


@pytest.fixture
def scene(page, daemon, cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATENTD_SOCKET", str(daemon.socket))
    monkeypatch.setenv("LATENTD_PYTHON", sys.executable)
    given = globals().get(page.stem, lambda cache: None)(cache) or {}
    names = {"cache": cache, "latentd": latentd, "torch": torch, "train": torch.sum} | given
    yield names
    if dist.is_initialized():
        dist.destroy_process_group()
    if (tmp_path / "cache").exists():
        names["cache"].close()
        stop_embedded(tmp_path / "cache")


def with_blocks(find):
    pages = [page for page in PAGES if find(page) and page not in [*GUIDES, JAX]]
    return pytest.mark.parametrize("page", pages, ids=[page.stem for page in pages])


@with_blocks(lambda page: blocks(page, "python") or commands(page))
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_examples_run(page, scene):
    for block in blocks(page, "python"):
        exec(compile(adapted(block), page.name, "exec"), scene)
    for command in commands(page):
        words = shlex.split(adapted(command).partition(">")[0])[1:]
        # These repeat what the page's Python has done.
        if made := {"mock": words[1:2], "import": words[-1:]}.get(words[0]):
            run(PROGRAMS / "latentctl", "rm", "--force", *made, check=False)
        if words[0] == "export":
            shutil.rmtree(words[-1], ignore_errors=True)
        quick = ["--seconds=0.1"] if words[0] == "bench" else []
        assert run(PROGRAMS / "latentctl", *words, *quick).stdout


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_two_runs_of_a_guide_are_one_long_run(page, tmp_path, monkeypatch, capsys):
    def steps_of(program):
        names = {}
        exec(compile(program, page.name, "exec"), names)
        names["cache"].close()
        assert names["dataset"].version == 1
        return re.findall(r"epoch \d+ step \d+ loss \d+\.\d+", capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    program = "\n".join(blocks(page, "python"))
    try:
        resumed = steps_of(program) + steps_of(program)
        (checkpoint,) = tmp_path.glob("*.pt")
        checkpoint.unlink()
        unbroken = steps_of(program.replace("STEPS = ", "STEPS = 2 * "))
    finally:
        stop_embedded(tmp_path / "cache")
    assert len(unbroken) >= 6
    assert resumed == unbroken


@with_blocks(lambda page: blocks(page, "c"))
def test_the_c_examples_compile(page):
    around = (
        '#include "latentd.h"\nvoid launch_step(void *, void *);\n'
        "void f(latentd_stream *stream, void *my_stream, latentd_error error) {{ {} }}"
    )
    for block in blocks(page, "c"):
        flags = ["-fsyntax-only", "-Wall", "-Werror", f"-I{ROOT}/client/include"]
        run("cc", *flags, "-xc", "-", input=around.format(block))


def test_the_configuration_is_read(tmp_path):
    (block,) = [b for b in blocks(ROOT / "docs/service.md", "ini") if "[latentd]" in b]
    (tmp_path / "latentd.conf").write_text(block)
    assert (
        "32" in run(PROGRAMS / "latentd", "--config", tmp_path / "latentd.conf", "--check").stdout
    )


def test_every_link_leads_somewhere_and_every_page_is_linked():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for page in [ROOT / "README.md", *PAGES]:
        for path, _, anchor in re.findall(r"\]\(([^)#:]*)(#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in anchors(target), (page.name, path, anchor)
    assert [
        p.name for p in PAGES if f"(docs/{p.name})" not in (ROOT / "README.md").read_text()
    ] == []
