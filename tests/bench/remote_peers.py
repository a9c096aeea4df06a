"""LitData and MosaicML Streaming, reading shuffled rows from a bucket onto an empty disk."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import numpy as np
import peers
import torch
from harness import BATCH, CORES
from torch.utils.data import DataLoader

PATIENCE = 20
"""Seconds. A batch can wait several for one download, so a short trial may catch only a few."""


def write_litdata(data, folder):
    from litdata.streaming import Cache
    from litdata.streaming.item_loader import TokensLoader

    cache = Cache(str(folder), chunk_bytes="64MB", item_loader=TokensLoader())
    for number, rows in enumerate(torch.from_numpy(data.array()).split(data.tokens)):
        cache[number] = rows.flatten()
    cache.done()
    cache.merge()


def read_litdata(data, location, local):
    import litdata as ld
    from litdata.streaming import downloader
    from litdata.streaming.item_loader import TokensLoader

    # Its fast downloads go through obstore, and it has no setting for a server without TLS.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    for workers in (CORES, 2 * CORES):
        dataset = ld.StreamingDataset(
            location,
            cache_dir=str(local / str(workers)),
            item_loader=TokensLoader(block_size=data.width),
            shuffle=True,
            item_shuffle_window="full",
            max_pre_download=4,
        )
        yield (
            f"LitData {version('litdata')} with {workers} workers",
            ld.StreamingDataLoader(dataset, batch_size=BATCH, num_workers=workers),
        )


def read_mosaicml(data, location, local):
    from streaming import StreamingDataset

    window_rows = data.buffer_bytes // (2 * data.width)
    dataset = StreamingDataset(
        remote=location,
        local=str(local),
        shuffle=True,
        batch_size=BATCH,
        shuffle_block_size=window_rows,
    )
    loader = DataLoader(dataset, batch_size=BATCH, num_workers=CORES)
    yield (
        f"MosaicML Streaming {version('mosaicml-streaming')} with {CORES} workers",
        (batch["x"] for batch in loader),
    )


PEERS = {"litdata": (write_litdata, read_litdata), "mosaicml": (peers.write_mds, read_mosaicml)}


def write(name, data):
    """Leaves the peer's files in a folder, and gives that."""
    with peers.workspace(data, name) as folder:
        PEERS[name][0](data, folder)
        kept = folder.rename(folder.with_name(f"{name}-files"))
        folder.mkdir()
    return kept


def upload(folder, store):
    with ThreadPoolExecutor(4) as pool:
        files = [path for path in folder.iterdir() if path.is_file()]
        list(pool.map(lambda path: store.put(path.name, path), files))
    shutil.rmtree(folder)


def rate_and_documents(batches, data):
    """The wait for the first batch does not count. A row's first value is its document."""
    start, documents = None, []
    for rows in batches:
        start = start or time.perf_counter()
        documents.append(len(np.unique(rows[:, 0].numpy())))
        if (seconds := time.perf_counter() - start) > PATIENCE:
            break
    return (len(documents) - 1) * data.batch_bytes / seconds, np.mean(documents)


def measure(name, data, location, environment):
    """The rate, distinct documents in a batch, and settings of the fastest way to read."""
    os.environ.update(environment)
    with peers.workspace(data, name) as local:
        return max(
            (*rate_and_documents(batches, data), settings)
            for settings, batches in PEERS[name][1](data, location, local)
        )
