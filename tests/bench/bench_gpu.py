"""Shuffled rows on their way to a GPU, beside the bus, the host's copy and a DataLoader."""

import itertools
import statistics
import time

import peers
import torch
from harness import (
    BATCH,
    CORES,
    gigabytes,
    heading,
    isolated,
    median_of,
    program_output,
    report,
    report_rates,
)
from torch.utils.data import DataLoader, Dataset

DEVICE = "cuda"
ROUNDS = 5
FEATURES = 16384
STEPS = 100


def seconds(batches, use=lambda batch: None):
    """For each batch, until the GPU has finished with the last."""
    torch.cuda.synchronize()
    start, count = time.perf_counter(), 0
    for batch in batches:
        use(batch)
        count += 1
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def afresh(loader, epochs):
    """Seeking away discards what was made ahead while the others ran."""
    loader.set_epoch(loader.epoch + 1)
    for _ in range(epochs):
        for batch in loader:
            yield batch["x"]


def bare_copies(host, device, count):
    """Each is one cudaMemcpyAsync."""
    return (device.copy_(host, non_blocking=True) for _ in range(count))


class MappedBatches(Dataset):
    """One gather for each batch, which is several times faster than a call for each row."""

    def __init__(self, data):
        self.rows = data.tensor()

    def __len__(self):
        return len(self.rows)

    def __getitems__(self, indices):
        return self.rows.index_select(0, torch.tensor(indices))


def data_loader_rate(data):
    results = []
    with peers.workspace(data, "pinned"):
        for workers in sorted({0, min(CORES, 4), min(CORES, 12)}):
            loader = DataLoader(
                MappedBatches(data),
                BATCH,
                shuffle=True,
                collate_fn=lambda rows: rows,
                pin_memory=True,
                **peers.worker_options(workers),
            )
            times = [
                seconds(rows.to(DEVICE, non_blocking=True) for rows in loader) for _ in range(3)
            ]
            results.append((data.batch_bytes / min(times), workers))
    return max(results)


def autoencoder_step(width):
    layers = torch.nn.Linear(width, FEATURES), torch.nn.ReLU(), torch.nn.Linear(FEATURES, width)
    model = torch.nn.Sequential(*layers).to(DEVICE, torch.bfloat16)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)

    def step(rows):
        optimizer.zero_grad()
        (model(rows) - rows).square().mean().backward()
        optimizer.step()

    return step


def run(cache, data, with_peers):
    heading(f"bf16 rows of {data.width:,}, to {torch.cuda.get_device_name()}")
    loader = data.write_to(cache).rows(BATCH, device=DEVICE)
    resident = next(iter(loader))["x"].clone()
    pinned, step = resident.cpu().pin_memory(), autoencoder_step(data.width)
    rounds = []
    for _ in range(1 + ROUNDS):
        fed = afresh(loader, STEPS + 1)
        next(fed)
        results = {
            "fed": seconds(itertools.islice(fed, STEPS), step),
            "resident": seconds(itertools.repeat(resident, STEPS), step),
            "ours": data.batch_bytes / seconds(afresh(loader, 4)),
            "bus": data.batch_bytes / seconds(bare_copies(pinned, resident, 4 * len(loader))),
        }
        (results["host"],) = program_output("copy_limit", data.path, data.batch_bytes, CORES)
        rounds.append(results)
    rounds = rounds[1:]  # The first warms PyTorch's allocator and kernels.
    ours, bus, host = (median_of(rounds, name) for name in ("ours", "bus", "host"))
    report("The path in use", loader.stats()["path"])
    report(
        "A bare loop of pinned copies; a threaded host copy", f"{gigabytes(bus)}; {gigabytes(host)}"
    )
    report_rates("Store to GPU, over the slower of those", ours, min(bus, host), at_least=0.9)
    ratio = statistics.median(results["fed"] / results["resident"] for results in rounds)
    report(
        f"An autoencoder's step with {FEATURES:,} features, over one on a batch that is there",
        f"{ratio:.3f} ({median_of(rounds, 'resident') * 1e3:.2f} ms)",
        ratio,
        at_most=1.02,
    )
    loader.close()
    cache.remove(data.name)
    if with_peers:
        theirs, workers = isolated(data_loader_rate, data)
        report_rates(
            f"Over `DataLoader(pin_memory=True)`: {workers} workers", ours, theirs, at_least=3
        )
