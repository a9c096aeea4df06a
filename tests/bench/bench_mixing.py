"""Distinct documents in a batch: 8 KiB rows, documents of 1,024, and 4 GiB to shuffle in."""

import itertools
import statistics

import numpy as np
import peers
import torch
from harness import BATCH, Data, heading, isolated, report

DOCUMENTS, TOKENS, WIDTH = 16384, 1024, 4096
BUFFER_ROWS = (4 << 30) // (2 * WIDTH)
STEPS = 4 * BUFFER_ROWS // BATCH


def mean_distinct(batches, steps=STEPS):
    return statistics.mean(len(np.unique(ids)) for ids in itertools.islice(batches, steps))


def peer_mixing(name, data):
    """On rows that hold just their document's number, in a buffer of as many rows."""
    with peers.workspace(data, name) as folder:
        settings, batches = next(getattr(peers, name)(data, folder))
        ids = (rows.float().numpy() @ [256, 1] for rows in batches())
        return mean_distinct(ids, 8 if name == "saev" else STEPS), settings.partition(":")[0]


def run(cache, folder, with_peers):
    heading("Distinct documents in a batch, over a uniform shuffle's")
    draws = np.random.default_rng(0).choice(DOCUMENTS * TOKENS, (STEPS, BATCH), replace=False)
    uniform = mean_distinct(draws // TOKENS)
    dataset = cache.mock("mixing", width=WIDTH, tokens=TOKENS, samples=DOCUMENTS)
    with dataset.rows(BATCH, framework="numpy") as loader:
        ours = mean_distinct(batch.sample_ids for batch in loader) / uniform
    report("latentd", f"{ours:.3f}", ours, at_least=0.9)
    cache.remove("mixing")

    data = Data(folder, 2, DOCUMENTS * TOKENS, TOKENS, BUFFER_ROWS * 4)
    ids = torch.arange(DOCUMENTS).repeat_interleave(TOKENS)
    torch.stack([ids // 256, ids % 256], 1).bfloat16().view(torch.int16).numpy().tofile(data.path)
    for name in ("llamascopium", "sae_lens", "saev") if with_peers else ():
        theirs, title = isolated(peer_mixing, name, data)
        report(title, f"{theirs / uniform:.3f}")
    data.path.unlink()
