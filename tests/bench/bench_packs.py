"""How full packs are, and how long they take to plan."""

import statistics
import time
from importlib.metadata import version

import multipack
import numpy as np
from harness import heading, program_output, report

import latentd

RANKS, BUDGET, LONGEST = 8, 16384, 8191


def log_normal(count):
    return np.clip(np.random.default_rng(count).lognormal(6, 1, count), 1, LONGEST).astype(np.int64)


def write_lengths(cache, lengths):
    """Rows of no width, because planning reads no payload."""
    rows = np.zeros((LONGEST, 0), np.uint8)
    with cache.writer(f"lengths-{len(lengths)}") as writer:
        for part in np.array_split(lengths, 1 + len(lengths) // 20000):
            writer.add_batch({"tokens": [rows[:length] for length in part]})
    return cache.dataset(f"lengths-{len(lengths)}")


def plan_of(dataset, budget, **options):
    with dataset.packs(
        budget, mesh=latentd.Mesh((0, RANKS)), framework="numpy", **options
    ) as loader:
        return loader.plan()


def timed(function, *arguments, rounds=1):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        function(*arguments)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def run_fill(cache):
    heading(f"Packing 200,000 log-normal lengths for {RANKS} ranks")
    lengths = log_normal(200_000)
    dataset = write_lengths(cache, lengths)
    for budget, padded in [(BUDGET, False), (12288, False), (LONGEST, False), (BUDGET, True)]:
        plan = plan_of(dataset, budget, padded=padded)
        steps, tokens = multipack.in_numba(lengths, budget, RANKS, padded)
        name = f"Budget {budget:,}{', padded' * padded}"
        assert plan["dropped"] == 0
        assert padded or abs(multipack.in_numpy(lengths, budget, RANKS)[0] - steps) <= 1
        report(
            f"{name}: tokens over capacity, %",
            f"{100 * plan['fill']:.2f} (multipack: {100 * tokens / (steps * RANKS * budget):.2f})",
            100 * plan["fill"],
            **({"at_least": 99.7} if (budget, padded) == (BUDGET, False) else {}),
        )
        report(
            f"{name}: steps over multipack's",
            f"{plan['steps']} over {steps}, which drops {lengths.sum() - tokens:,} tokens; "
            f"the lower bound is {-(-lengths.sum() // (RANKS * budget))}",
            plan["steps"] / steps,
            at_most=1,
        )
    for balance in ("tokens", 24576, "attention"):
        plan = plan_of(dataset, BUDGET, balance=balance)
        report(
            f"Mean cost over each step's dearest, with `balance={balance!r}`, %",
            f"{100 * plan['balance']:.2f}",
        )


def run_planning(cache, folder):
    heading("Planning an epoch of packs")
    epochs = {}
    for count in (10**7, 10**6):
        lengths = log_normal(count)
        lengths.astype(np.uint32).tofile(folder / "lengths")
        epochs[count] = program_output("pack_speed", folder / "lengths", BUDGET, RANKS, 0, 0)[2]
    ours = epochs[10**6]
    slow = timed(multipack.in_numpy, lengths, BUDGET, RANKS)
    multipack.in_numba(lengths[:1000], BUDGET, RANKS)
    fast = timed(multipack.in_numba, lengths, BUDGET, RANKS, rounds=3)
    dataset = write_lengths(cache, lengths)
    first = timed(plan_of, dataset, BUDGET)
    whole = timed(plan_of, dataset, BUDGET, rounds=5)
    for name, mine, theirs, target in [
        ("1 million samples, over multipack in NumPy", ours, slow, {"at_most": 0.1}),
        (
            f"The same, over InstructLab {version('instructlab-training')}'s in Numba",
            ours,
            fast,
            {},
        ),
        ("Making the loader, over multipack in NumPy", whole, slow, {}),
        ("The same, the first time on a version", first, slow, {}),
        (
            "10 million samples, over ten times 1 million",
            epochs[10**7],
            10 * ours,
            {"at_most": 1.5},
        ),
    ]:
        report(
            name, f"{mine / theirs:.3f} ({mine:.3f} s over {theirs:.3f} s)", mine / theirs, **target
        )


def run(cache, folder):
    run_fill(cache)
    run_planning(cache, folder)
