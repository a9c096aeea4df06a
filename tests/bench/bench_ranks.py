"""Resuming, planning a huge order, and several ranks on one daemon."""

import itertools
import multiprocessing
import statistics
import time
from importlib.metadata import version

import peers
from harness import BATCH, heading, isolated, program_output, report, report_rates

import latentd

ROUNDS = 9
EPOCHS = 4


def first_batch_time(make, state=None):
    """From making the loader to holding its first batch."""
    start = time.perf_counter()
    loader = make()
    if state is not None:
        loader.load_state_dict(state)
    next(iter(loader))
    return time.perf_counter() - start


def fresh_and_resumed(make, state, rounds):
    times = [(first_batch_time(make), first_batch_time(make, state)) for _ in range(rounds)]
    return tuple(statistics.median(column) for column in zip(*times, strict=True))


def resume_torchdata(data):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make():
        return StatefulDataLoader(peers.MappedRows(data), BATCH, shuffle=True)

    with peers.workspace(data, "torchdata"):
        loader = make()
        for _ in itertools.islice(loader, len(loader) * 9 // 10):
            pass
        return f"torchdata {version('torchdata')} `StatefulDataLoader`", *fresh_and_resumed(
            make, loader.state_dict(), 3
        )


def resume_mosaicml(data):
    from streaming import StreamingDataLoader, StreamingDataset

    with peers.workspace(data, "mosaicml") as folder:
        peers.write_mds(data, folder)

        def make():
            return StreamingDataLoader(
                StreamingDataset(local=str(folder), shuffle=True, batch_size=BATCH),
                batch_size=BATCH,
            )

        loader = make()
        next(iter(loader))
        state = loader.dataset.state_dict(data.rows // BATCH * 9 // 10 * BATCH, from_beginning=True)
        return f"MosaicML Streaming {version('mosaicml-streaming')}", *fresh_and_resumed(
            make, state, 1
        )


def report_resume(name, fresh, resumed, **target):
    result = f"{resumed / fresh:.2f}x ({resumed * 1e3:.1f} ms over {fresh * 1e3:.1f} ms)"
    report(f"First batch at 90% over a fresh start: {name}", result, resumed / fresh, **target)


def consume(dataset, rank, ranks, barrier):
    loader = dataset.rows(
        global_batch_size=BATCH,
        fields=["x"],
        mesh=latentd.Mesh(data=(rank, ranks)),
        framework="numpy",
    )
    for timed in (False, True):
        if timed:
            barrier.wait()
        loader.set_epoch(100 * timed)
        for _ in range(EPOCHS):
            for _batch in loader:
                pass
    barrier.wait()


def joint_rate(dataset, data, ranks):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(ranks + 1, timeout=120)
    processes = [
        context.Process(target=consume, args=(dataset, rank, ranks, barrier))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    barrier.wait()
    start = time.perf_counter()
    barrier.wait()
    elapsed = time.perf_counter() - start
    for process in processes:
        process.join()
    return EPOCHS * data.rows * data.width * 2 / elapsed


def run(cache, data, with_peers):
    heading(f"Resuming and ranks, rows of {data.width:,}")
    dataset = data.write_to(cache, tokens=True)
    for name, ignore in (("latentd", None), ("latentd with `ignore`", {"tokens": [0, 100]})):

        def make(ignore=ignore):
            return dataset.rows(BATCH, fields=["x"], ignore=ignore)

        with make() as loader:
            for _ in loader:
                pass
            state = loader.state_dict(step=len(loader) * 9 // 10)
        report_resume(name, *fresh_and_resumed(make, state, ROUNDS), at_most=1.5)
    for peer in (resume_torchdata, resume_mosaicml) if with_peers else ():
        report_resume(*isolated(peer, data))

    rounds = [(joint_rate(dataset, data, 1), joint_rate(dataset, data, 4)) for _ in range(5)]
    one, four = (statistics.median(column) for column in zip(*rounds, strict=True))
    report_rates("Four ranks together over one", four, one, at_least=0.9)
    cache.remove(data.name)


def run_plan():
    heading("Planning 10^12 rows")
    seconds, size = program_output("plan_scale")
    report(
        "Plan, seek to 90% and find a batch's rows, ms",
        f"{seconds * 1e3:.2f}",
        seconds * 1e3,
        at_most=50,
    )
    report("Peak memory of that process, MiB", f"{size / 2**20:.1f}", size / 2**20, at_most=64)
