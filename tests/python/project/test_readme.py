"""The README's examples and command, as they stand. The oldest versions run them too."""

import re
import shlex
import sysconfig
from pathlib import Path

import pytest
import torch
from support import ROOT, run, stop_embedded

import latentd

README = (ROOT / "README.md").read_text()
CAPTURE, BUCKET, WRITER = re.findall(r"^```python\n(.*?)^```", README, re.S | re.M)


@pytest.fixture
def names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    yield names
    names["cache"].close()
    stop_embedded(tmp_path / "cache")


def test_it_opens_with_real_activations(names, capsys):
    Path("corpus.txt").write_text("The cat sat on the mat.\n" * 32)
    exec(CAPTURE, names)
    assert capsys.readouterr().out == "torch.Size([256, 768])\n"


def test_a_location_is_filled_and_read(names):
    """In a folder. tests/python/remote runs it on a bucket."""

    def encode(keys):
        return [{"resid": torch.full((1024, 8), float(key))} for key in keys]

    batches = []
    names.update(latentd=latentd, keys=range(8), encode=encode, train=batches.append)
    exec(BUCKET.replace("s3://bucket", "./shared"), names)
    assert torch.cat(batches)[:, 0].long().bincount().tolist() == [1024] * 8
    latentctl = Path(sysconfig.get_path("scripts"), "latentctl")
    assert "all intact" in run(latentctl, "--store=cache", "verify", "./shared/gpt2").stdout


def test_a_dataset_is_written_read_and_shown(names, capsys):
    exec(WRITER, names)
    assert set(capsys.readouterr().out.splitlines()) == {"torch.Size([4096, 768])"}
    program, *words = shlex.split(re.search(r"`(latentctl --store.*?)`", README)[1])
    assert "mine" in run(Path(sysconfig.get_path("scripts"), program), *words).stdout
