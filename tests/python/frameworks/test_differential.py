"""Lightning, Accelerate and torchdata train with a loader as they do with a `DataLoader`.

differential.py describes the matrix, and jobs/frameworks.py has each framework's script.
"""

import dataclasses
import json
import sys

import differential
import pytest
from differential import EPOCHS
from support import JOBS, job_environment, run

MATRIX = differential.matrix()
CASES = {
    "accelerate": differential.chosen(MATRIX, 30),
    "lightning": differential.chosen(MATRIX, 20),
    # torchdata has no part in validation or accumulation.
    "torchdata": differential.chosen(
        [case for case in MATRIX if not case.validates and case.change != "accumulation"], 12
    ),
}


def compare(ours, reference, skipped=0):
    """`skipped` is how many of the reference's batches came before the checkpoint."""
    assert ours["seen"] == reference["seen"][skipped:]
    assert ours["steps"] == [n - skipped for n in reference["steps"] if n > skipped]
    assert ours["weights"] == pytest.approx(reference["weights"], abs=1e-6)
    for epoch, metrics in ours["metrics"].items():
        assert metrics == pytest.approx(reference["metrics"][epoch], abs=1e-5)


def check_case(results, framework, case):
    ranks = results[f"{framework} {case}"]
    assert len(ranks) == case.resumed_ranks
    for rank, result in enumerate(ranks):
        ours = result["loader"]
        if case.resume and not case.change:
            epoch, trained = case.checkpoint
            whole = results[f"{framework} {case.uninterrupted}"][rank]
            compare(ours, whole["reference"], epoch * case.batches + trained)
        else:
            compare(ours, result["reference"])
        if not case.resume:
            assert len(ours["seen"]) == EPOCHS * case.batches
            assert len(ours["metrics"]) == EPOCHS * case.validates
        assert ours["steps"][-1] == len(ours["seen"])
        assert (str(EPOCHS - 1) in ours["metrics"]) == case.validates


def check_two_ranks(results, cache):
    expected = [differential.batches_of(cache, "rows", rank, 2)[0] for rank in range(2)]
    expected = [[batch["id"].tolist() for batch in batches] for batches in expected]
    assert results["early in Lightning"] == results["early in Accelerate"] == expected
    for rank in range(2):
        assert sorted(results["gathered from buckets"][rank]) == list(range(0, 280, 10))
        given, wanted = results["FSDP2"][rank]
        assert given == wanted
        assert "would shard it again" in results["sharded again"][rank]
        assert "mesh=strategy.device_mesh" in results["peers in Lightning"][rank]
        assert "mesh=accelerator.torch_device_mesh" in results["peers in Accelerate"][rank]


@pytest.mark.timeout(1800)
def test_a_loader_trains_as_a_dataloader_does(daemon, cache, tmp_path, subtests):
    differential.write_datasets(cache)
    listed = {name: list(map(dataclasses.asdict, cases)) for name, cases in CASES.items()}
    (tmp_path / "cases.json").write_text(json.dumps(listed))
    run(sys.executable, JOBS / "frameworks.py", tmp_path, env=job_environment(daemon), cwd=tmp_path)
    results = {}
    for name in ("first-0", "pair-0", "pair-1", "last-0"):
        for key, result in json.loads((tmp_path / f"{name}.json").read_text()).items():
            results.setdefault(key, []).append(result)
    for framework, cases in CASES.items():
        for case in dict.fromkeys([*cases, *(case.uninterrupted for case in cases)]):
            with subtests.test(f"{framework} {case}"):
                check_case(results, framework, case)
    check_two_ranks(results, cache)
