"""Transformers' Trainer with a loader and with a DataLoader, on one rank and on two."""

import differential
import pytest
from differential import HELD_OUT
from support import JOBS, Daemon, flat, job_environment, job_results, torchrun
from trainers import OLDEST, write_texts

CASES = differential.chosen(differential.matrix(), 12)
pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("node"))
    try:
        with daemon.connect() as cache:
            differential.write_datasets(cache)
            yield daemon, write_texts(cache)
    finally:
        assert daemon.stop() == 0


@pytest.fixture(scope="module")
def results(texts, tmp_path_factory):
    """Gives what each rank that took part in a run found."""
    folder = tmp_path_factory.mktemp("job")
    torchrun(2, JOBS / "hf.py", folder, env=job_environment(texts[0]), cwd=folder)
    ranks = job_results(folder, 2)
    return lambda name: [rank[str(name)] for rank in ranks if str(name) in rank]


def by_step(ranks, side):
    """The ids that each optimizer step trained on, over all ranks."""
    ends = ranks[0][side]["ends"]
    return [
        sorted(flat(flat(rank[side]["seen"][first:end]) for rank in ranks))
        for first, end in zip([0, *ends], ends, strict=False)
    ]


def errors(run):
    """Each evaluation counted every sample once, in its loss as in its metrics."""
    for entry in run["evaluations"]:
        assert entry["eval_count"] == HELD_OUT
        assert entry["eval_loss"] == pytest.approx(entry["eval_error"], rel=1e-4)
    return [entry["eval_error"] for entry in run["evaluations"]]


def assert_same_model(found, expected):
    assert found["weights"] == pytest.approx(expected["weights"], rel=1e-4)
    wanted = [entry["eval_error"] for entry in expected["evaluations"]]
    count = min(len(wanted), len(errors(found)))
    assert errors(found)[-count:] == pytest.approx(wanted[-count:], rel=1e-4)


@pytest.mark.parametrize("case", sorted({c.uninterrupted for c in CASES}, key=str), ids=str)
def test_a_run_is_that_of_a_dataloader(results, case):
    assert len(results(case)) == case.ranks
    for rank in results(case):
        found, expected = rank["loader"], rank["reference"]
        assert len(found["seen"]) >= 2 * case.batches
        for name in ("seen", "ends", "global_step"):
            assert found[name] == expected[name]
        assert_same_model(found, expected)
        assert len(found["evaluations"]) == case.validates * found["global_step"]
        epochs = [[entry["epoch"] for entry in run["evaluations"]] for run in (found, expected)]
        assert epochs[0] == pytest.approx(epochs[1])


def steps_can_be_repeated(case):
    """Where accumulation does not divide an epoch, 4.46 carries batches over and steps without
    averaging over the ranks. It also sums the batches of a step, where ranks are averaged."""
    accumulations = (case.accumulation, case.resumed_accumulation)
    divides = not any(case.batches % each for each in accumulations)
    if case.change == "accumulation":
        divides &= case.checkpoint[1] % case.resumed_accumulation == 0
    regrouped = case.kind == "packs" and case.change == "ranks"
    return not OLDEST or (divides and not regrouped) or (case.ranks == 1 and not case.change)


@pytest.mark.parametrize("case", [c for c in CASES if c.resume], ids=str)
def test_a_resumed_run_goes_on_as_a_dataloaders_does(results, case):
    ranks, whole = results(case), results(case.uninterrupted)
    assert len(ranks) == case.resumed_ranks
    step = ranks[0]["step"]
    if case.change != "accumulation":
        assert by_step(ranks, "loader") == by_step(whole, "reference")[step:]
        assert ranks[0]["loader"]["global_step"] == whole[0]["reference"]["global_step"]
    for rank in ranks:
        found, expected = rank["loader"], whole[0]["reference"]
        assert len(errors(found)) == case.validates * found["global_step"]
        if case.change == "accumulation":
            # In 4.46, a follower stops at its last whole step.
            short = OLDEST and case.kind == "follower"
            unseen = short * (len(rank["left"]) % case.resumed_accumulation)
            assert found["seen"] == rank["left"][: len(rank["left"]) - unseen]
            expected = rank["epochs"][-1]
        if steps_can_be_repeated(case):
            assert_same_model(found, expected)
            if case.change == "accumulation":
                assert found["global_step"] == step + sum(e["global_step"] for e in rank["epochs"])


@pytest.mark.parametrize("trainer", ["stock"] if OLDEST else ["stock", "sft"])
def test_two_ranks_train_and_evaluate_on_packs_as_on_single_samples(results, texts, trainer):
    predicted = sum(len(texts[1][key]["input_ids"]) - 1 for key in range(21))
    for rank in results(trainer):
        assert rank["distance"] < 1e-5
        assert rank["losses"][0] == pytest.approx(rank["losses"][1], rel=1e-5)
        assert rank["few"][0] == pytest.approx(rank["few"][1], rel=1e-5)
        assert rank["labels"] == predicted


def test_uneven_packs_are_gathered_from_a_loader_made_before_the_ranks_met(results):
    for rank in results("uneven"):
        assert rank["rows"] == 70
        assert rank["losses"][0] == pytest.approx(rank["losses"][1], rel=1e-5)


def test_tensor_and_context_peers_get_the_same_whole_sequences(results, texts):
    first, second = results("peers")
    assert first == second
    samples = [texts[1][key]["input_ids"].tolist() for key in range(21)]
    for axis in ("tp", "cp", "cp, cut"):
        rows = flat(first[axis])
        assert [row[: len(ids)] for row, ids in zip(rows, samples, strict=True)] == samples
        assert axis == "tp" or all(len(row) % 4 == 0 for row in rows)
    assert first["predicted"] == 21
    assert "padded=True" in first["packs"]
