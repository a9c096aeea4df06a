"""Imports what the real tools wrote, and compares it with what their own readers give."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support import JOBS, ROOT, Daemon, job_environment, run

import latentd

PYTHON = ROOT / ".venv-bench/bin/python"
HOOKS = ["blocks.0.hook_resid_post", "blocks.1.hook_mlp_out"]

pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="`./dev test` installs the tools")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Gives the folder of jobs/tools.py, if the named job has succeeded."""
    folder = tmp_path_factory.mktemp("tools")
    (folder / "path").mkdir()
    (folder / "path/latentd").symlink_to(Path(latentd.__file__).parent)
    daemon = Daemon(folder / "node")
    settings = {"PYTHONPATH": str(folder / "path"), "HF_HUB_OFFLINE": "1"}
    try:
        run(PYTHON, JOBS / "tools.py", folder, env=job_environment(daemon) | settings, cwd=folder)
    finally:
        daemon.stop()
    failures = json.loads((folder / "failures.json").read_text())

    def after(job):
        assert job not in failures, failures[job]
        return folder

    return after


def expected(folder):
    return torch.load(f"{folder}.expected", weights_only=False)


def assert_same(ours, theirs):
    theirs = torch.as_tensor(theirs)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert torch.equal(*(x.flatten().clone().view(torch.uint8) for x in (ours, theirs)))


def all_rows(dataset):
    [batch] = dataset.rows(dataset.num_rows, shuffle=False)
    return batch


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
@pytest.mark.parametrize("kind", ["sequences", "stacked", "flat"])
def test_llamascopium(made, cache, kind, suffix):
    folder = made("llamascopium") / f"llamascopium-{kind}-{suffix}"
    theirs = expected(folder)
    dataset, whole = cache.import_(folder, "x"), cache.import_(folder, "y", keep_masked=True)
    assert dataset.fields.keys() == {*HOOKS, "tokens", "mask", "attention_mask"}
    assert dataset.num_rows < whole.num_rows
    rows, every = all_rows(dataset), all_rows(whole)
    for name in dataset.fields:
        assert_same(rows[name], torch.cat([part[name] for part in theirs["rows"]]))
        stored = torch.cat([chunk[name] for chunk in theirs["chunks"]])
        assert_same(every[name], stored if kind == "flat" else stored.flatten(0, 1))
    if kind == "flat":
        assert len(dataset) == 24
        return
    masks = torch.cat([chunk["mask"] for chunk in theirs["chunks"]])
    assert [rows.sample_ids.tolist(), rows.positions.tolist()] == masks.nonzero().T.tolist()
    metas = [meta for chunk in theirs["chunks"] for meta in chunk["meta"]]
    assert [dataset.meta(key) for key in range(len(dataset))] == metas


def test_saelens(made, cache):
    folder = made("saelens") / "saelens"
    assert len(list(folder.glob("*.arrow"))) > 1
    rows = all_rows(dataset := cache.import_(folder, "x"))
    assert dataset.keys() == list(range(48))
    activations, tokens = expected(folder)
    assert_same(rows["transformer.h.0"], activations)
    assert_same(rows["token_ids"], tokens.int())


def test_columns_of_hugging_face(made, cache):
    folder = made("huggingface") / "huggingface"
    dataset, rows = cache.import_(folder, "x"), expected(folder)
    assert dataset.fields == {
        "cube": "float16",
        "ragged": "float32",
        "ids": "uint16",
        "flags": "bool",
        "large": "int8",
        "score": "float64",
        "label": "int64",
    }
    assert len(dataset) == len(rows) == 23
    for key, row in enumerate(rows):
        assert dataset.meta(key) == {"text": row.pop("text")}
        assert {name: value.tolist() for name, value in dataset[key].items()} == row


def test_saev(made, cache):
    folder = made("saev") / "saev"
    dataset, images = cache.import_(folder, "x"), expected(folder)
    assert dataset.keys() == list(range(11))
    assert dataset.fingerprint["ckpt"] == "ViT-L-14/openai"
    for key, layers in enumerate(images):
        assert_same(dataset[key]["layer_-2"], layers[0])
        assert_same(dataset[key]["layer_3"], layers[1])
    [batch] = dataset.rows(44, ignore={"patch": [-1]}, shuffle=False)
    assert_same(batch["layer_3"], images[:, 1, 1:].flatten(0, 1))


def test_wan_in_energon_tars(made, cache):
    folder = made("wan") / "wan"
    assert (folder / ".nv-meta").is_dir()
    dataset, samples = cache.import_(folder, "x"), expected(folder)
    assert dataset.keys() == [sample["__key__"] for sample in samples]
    assert len(samples) == 8
    for key, sample in zip(dataset, samples, strict=True):
        assert_same(dataset[key]["pth"], sample["pth"])
        assert_same(dataset[key]["pickle"], sample["pickle"])
        assert dataset.meta(key) == sample["json"]


def test_other_members_of_a_compressed_tar(made, cache):
    folder = made("compressed") / "compressed"
    dataset, samples = cache.import_(folder / "all.tar.gz", "x"), expected(folder)
    assert dataset.keys() == [sample["__key__"] for sample in samples]
    assert len(samples) == 4
    for key, sample in zip(dataset, samples, strict=True):
        ours = dataset[key]
        assert_same(ours.pop("latents.npy"), sample["latents.npy"])
        assert_same(ours.pop("small.npy"), sample["small.npy.gz"])
        assert_same(ours.pop("npz.mean"), sample["npz"]["mean"])
        assert_same(ours.pop("pyd.ids"), sample["pyd"]["ids"])
        assert_same(ours.pop("cls"), np.array(sample["cls"]))
        assert not ours
        assert dataset.meta(key) == {"txt": sample["txt"], "pyd.source": "web"}


@pytest.mark.parametrize("job", ["train_saelens", "train_llamascopium"])
def test_the_tools_own_trainers_learn_from_a_loader(made, job):
    output = (made(job) / f"{job}.py.output").read_text()
    before, after = map(float, re.search(r"error (\S+) before, (\S+) after", output).groups())
    assert after < 0.5 * before


def test_saelens_loads_what_the_example_saved(made):
    assert expected(made("train_saelens") / "sae") == (32, 16)


def test_batches_are_those_of_llamascopiums_own_factory(made):
    pairs = expected(made("train_llamascopium") / "batches")
    assert len(pairs) > 8
    for theirs, ours in pairs:
        assert ours.keys() == theirs.keys()
        for name in theirs:
            assert_same(ours[name], theirs[name])
