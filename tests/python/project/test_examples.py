"""The examples that encode and pack, with their real models."""

import json
import re
import runpy
import sys

import numpy as np
import pytest
from support import ROOT, job_environment, run, torchrun


def test_ranks_encode_each_clip_and_caption_once_and_train_as_one_process_does(
    start_daemon, tmp_path
):
    captions, daemon = tmp_path / "captions.json", start_daemon(name="alone")
    script = [ROOT / "examples/train_video.py", "--clips=15", "--epochs=3", "--captions", captions]
    alone = run(sys.executable, *script, env=job_environment(daemon)).stdout
    shared = torchrun(2, *script, env=job_environment(start_daemon(name="shared"))).stdout
    for output in (alone, shared):
        clips = sorted(map(int, re.findall(r"encoded clip-(\d+)", output)))
        assert clips == [index for index in range(15) if index != 5]
        assert len(re.findall("encoded the caption", output)) == 16
        assert "left out clip-0005: OSError" in output
        assert 0 < int(re.search(r"dropped (\d+) captions", output)[1]) < 12
    assert re.search(r"digest \w+ in 3 buckets", alone)[0] in shared
    losses = [np.array(re.findall(r"loss (\S+)", output), float) for output in (alone, shared)]
    assert len(losses[0]) == 15
    np.testing.assert_allclose(losses[1], losses[0], rtol=1e-5)
    assert losses[0][-5:].mean() < 0.9 * losses[0][:5].mean()

    captions.write_text(json.dumps(json.loads(captions.read_text()) | {"clip-0003": "a cat"}))
    edited = run(sys.executable, *script, "--epochs=0", env=job_environment(daemon)).stdout
    assert re.findall("encoded .*", edited) == ["encoded the caption 'a cat'"]


def test_a_crosscoder_learns_two_layers_that_were_cached_apart(daemon, monkeypatch, capsys):
    monkeypatch.setenv("LATENTD_SOCKET", str(daemon.socket))
    for flags in (["--layers", "1", "--steps=0"], ["--layers", "1", "2", "--steps=40"]):
        monkeypatch.setattr(sys, "argv", ["crosscoder", "--passages=16", *flags])
        runpy.run_path(str(ROOT / "examples/train_crosscoder.py"), run_name="__main__")
    second = capsys.readouterr().out
    assert "versions 1 1" in second
    before, after = np.array(re.findall(r"unexplained (\S+) (\S+)", second), float)[[0, -1]]
    assert (after < 0.6 * before).all()


@pytest.mark.long
def test_a_draft_head_is_accepted_more_often_after_two_ranks_train_and_resume(daemon, tmp_path):
    script = [ROOT / "examples/train_draft.py", "--output", tmp_path, "--conversations=40"]
    script += ["--answer-tokens=16", "--max-tokens=256"]
    first = torchrun(2, *script, "--steps=12", env=job_environment(daemon)).stdout
    second = run(sys.executable, *script, "--steps=24", env=job_environment(daemon)).stdout
    assert re.findall(r"step (\d+) loss", first + second) == [str(n + 1) for n in range(24)]
    before, middle, resumed, after = map(float, re.findall(r"accepts (\S+)%", first + second))
    assert before < 5 < 15 < after
    assert middle == resumed


def test_cogvideox_reaches_its_last_step_and_resumes_on_two_ranks(daemon, tmp_path):
    def figures(output):
        found = re.findall(
            r"^(step \d+|epoch \d+) (?:loss|validation of 5 clips) (\S+)", output, re.M
        )
        return {name: float(value) for name, value in found}

    script = [ROOT / "examples/train_cogvideox.py", "--output", tmp_path, "--steps=11"]
    environment = job_environment(daemon) | {"ACCELERATE_USE_CPU": "true"}
    whole = figures(run(sys.executable, *script, env=environment).stdout)
    assert list(whole)[-3:] == ["step 10", "step 11", "epoch 3"]
    assert whole["epoch 3"] < 0.95 * whole["epoch 0"]
    resume = ["--resume", tmp_path / "checkpoint-5"]
    resumed = figures(torchrun(2, *script, *resume, env=environment).stdout)
    later = list(whole)[list(whole).index("step 6") :]
    assert list(resumed) == later
    np.testing.assert_allclose(list(resumed.values()), [whole[name] for name in later], rtol=1e-3)


@pytest.mark.long
def test_the_packed_loss_of_distilgpt2_is_the_unpacked_one(daemon):
    flags = ["--paragraphs=60", "--steps=2", "--effective-batch-size=8", "--max-tokens=192"]
    output = run(
        sys.executable, ROOT / "examples/pack_text.py", *flags, env=job_environment(daemon)
    ).stdout
    assert 1 < int(re.search(r"steps of (\d+) packs", output)[1]) <= 4
    losses = np.array(re.findall(r"packed (\S+) unpacked (\S+)", output), float)
    assert losses.shape == (2, 2)
    np.testing.assert_allclose(losses[:, 0], losses[:, 1], rtol=1e-5)


@pytest.mark.long
def test_two_trainers_get_every_token_once_from_a_producer_that_is_killed():
    flags = ["--sequences=280", "--limit=32", "--layer=1", "--features=64"]
    output = run(sys.executable, ROOT / "examples/train_while_caching.py", *flags).stdout
    first, second = map(int, re.findall(r"starts at sequence (\d+)", output))
    assert first == 0 < second < 280
    totals = re.findall(r"(\d+) tokens, with the checksum (\w+)", output)
    assert totals == [(str(280 * 128), totals[0][1])] * 3
    losses = np.array(re.findall(r"fell from (\S+) to (\S+)\.", output), float)
    assert (losses[:, 1] < 0.8 * losses[:, 0]).tolist() == [True, True]
    total, most = map(float, re.search(r"(\d+) MiB went through at most (\S+)", output).groups())
    assert total > 3 * 32 >= 3 * most
