"""The other loaders, each from its own format. Each gets the best of the settings tried here."""

import contextlib
import functools
import os
import shutil
import warnings
from importlib.metadata import version

import numpy as np
import torch
from harness import BATCH, CORES, TOKENS, timed_pass
from torch.utils.data import DataLoader, Dataset

PATIENCE = 5
PEERS = {}


def peer(function):
    """A peer writes its format, then yields (settings, function that gives an epoch's batches)."""
    PEERS[function.__name__] = function
    return function


def worker_options(workers):
    return {"num_workers": workers, "persistent_workers": workers > 0}


@peer
def llamascopium(data, folder):
    from llamascopium import (
        ActivationFactory,
        ActivationFactoryActivationsSource,
        ActivationFactoryConfig,
        ActivationFactoryTarget,
    )
    from safetensors.torch import save_file

    (folder / "x").mkdir()
    for number, rows in enumerate(data.tensor().split(4 * BATCH)):
        ones = torch.ones(len(rows) // data.tokens, data.tokens, dtype=torch.int64)
        chunk = {
            "activation": rows.view(-1, data.tokens, data.width),
            "tokens": ones,
            "mask": ones.bool(),
            "attention_mask": ones.clone(),
        }
        save_file(chunk, folder / f"x/chunk-{number}.safetensors")
    for workers in (0, CORES):
        source = ActivationFactoryActivationsSource(
            name="x", path=str(folder), num_workers=workers, prefetch=2 if workers else None
        )
        config = ActivationFactoryConfig(
            sources=[source],
            target=ActivationFactoryTarget.ACTIVATIONS_1D,
            hook_points=["x"],
            batch_size=BATCH,
            buffer_size=data.buffer_bytes // (2 * data.width),
        )
        yield (
            f"llamascopium {version('llamascopium')}: safetensors, {data.buffer_bytes >> 20} MiB "
            f"buffer, {workers} workers",
            lambda config=config: (batch["x"] for batch in ActivationFactory(config).process()),
        )


@peer
def sae_lens(data, folder):
    import datasets
    import pyarrow as pa
    from sae_lens import ActivationsStore

    # Arrow has no bf16, so this is SAELens's default of f32. Its rate counts the same rows.
    features = datasets.Features({"x": datasets.Array2D((data.tokens, data.width), "float32")})
    schema = features.arrow_schema
    with pa.ipc.new_stream(str(folder / "all.arrow"), schema) as writer:
        for part in data.tensor().split(BATCH):
            rows = pa.ListArray.from_arrays(
                np.arange(BATCH + 1, dtype=np.int32) * data.width, part.float().numpy().ravel()
            )
            sequences = pa.ListArray.from_arrays(
                np.arange(0, BATCH + 1, data.tokens, dtype=np.int32), rows
            )
            writer.write_batch(
                pa.record_batch(
                    [pa.ExtensionArray.from_storage(schema.field("x").type, sequences)],
                    schema=schema,
                )
            )
    datasets.Dataset.from_file(str(folder / "all.arrow")).save_to_disk(folder / "cache")
    (folder / "all.arrow").unlink()

    def batches(prompts):
        store = ActivationsStore(
            model=None,
            dataset=None,
            streaming=False,
            hook_name="x",
            hook_head_index=None,
            context_size=data.tokens,
            d_in=data.width,
            n_sequences_in_buffer=data.buffer_bytes // (2 * data.width * data.tokens),
            total_training_tokens=data.rows,
            store_batch_size_prompts=prompts,
            train_batch_size_tokens=BATCH,
            prepend_bos=False,
            normalize_activations="none",
            device=torch.device("cpu"),
            dtype="bfloat16",
            cached_activations_path=str(folder / "cache"),
        )
        return (store.next_batch() for _ in range(data.rows // BATCH))

    for prompts in (32, data.buffer_bytes // (4 * data.width * data.tokens)):
        yield (
            f"SAELens {version('sae-lens')}: Arrow, {data.buffer_bytes >> 20} MiB buffer, "
            f"{prompts} sequences a read",
            functools.partial(batches, prompts),
        )


def saev(data, folder):
    """Only the cold runs use it."""
    from saev.activations import Dataset, Metadata
    from saev.config import DataLoad

    images, each = data.rows // data.tokens, 1024
    for number, rows in enumerate(data.tensor().view(images, data.tokens, -1).split(each)):
        shape = (each, data.tokens + 1, data.width)
        shard = np.memmap(folder / f"acts{number:06}.bin", np.float32, "w+", shape=shape)
        for image, tokens in enumerate(rows):
            shard[image, 1:] = tokens.float().numpy()
        del shard
    metadata = Metadata(
        "clip", "", (0,), data.tokens, True, data.width, 0, images, each * (data.tokens + 1), ""
    )
    metadata.dump(folder / "metadata.json")
    dataset = Dataset(DataLoad(str(folder), layer=0, scale_mean=False, scale_norm=False))
    for workers in (CORES, 4 * CORES):
        loader = DataLoader(dataset, BATCH, shuffle=True, num_workers=workers, prefetch_factor=1)
        yield (
            f"saev {version('saev')}: f32 shards under `DataLoader`, {workers} workers",
            lambda loader=loader: (batch["act"] for batch in loader),
        )


@peer
def litdata(data, folder):
    import litdata as ld
    from litdata.streaming import Cache
    from litdata.streaming.item_loader import TokensLoader

    cache = Cache(str(folder), chunk_bytes="64MB", item_loader=TokensLoader())
    for number, rows in enumerate(torch.from_numpy(data.array()).split(TOKENS)):
        cache[number] = rows.flatten()
    cache.done()
    cache.merge()
    for workers in (0, CORES):
        dataset = ld.StreamingDataset(
            str(folder), item_loader=TokensLoader(block_size=data.width), shuffle=True
        )
        loader = ld.StreamingDataLoader(dataset, batch_size=BATCH, num_workers=workers)
        yield (
            f"LitData {version('litdata')}: TokensLoader, 64 MB chunks, {workers} workers",
            loader.__iter__,
        )


def write_mds(data, folder):
    from streaming import MDSWriter

    with MDSWriter(out=str(folder), columns={"x": f"ndarray:int16:{data.width}"}) as writer:
        for row in np.asarray(data.array()):
            writer.write({"x": row})


@peer
def mosaicml(data, folder):
    from streaming import StreamingDataset

    write_mds(data, folder)
    dataset = StreamingDataset(local=str(folder), shuffle=True, batch_size=BATCH)
    loader = DataLoader(dataset, batch_size=BATCH, **worker_options(CORES))
    yield (
        f"MosaicML Streaming {version('mosaicml-streaming')}: MDS, py1e shuffle, {CORES} workers",
        lambda: (batch["x"] for batch in loader),
    )


class MappedRows(Dataset):
    def __init__(self, data):
        self.rows = data.tensor()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


@peer
def dataloader(data, folder):
    for workers in (0, CORES):
        loader = DataLoader(MappedRows(data), BATCH, shuffle=True, **worker_options(workers))
        yield (
            f"PyTorch {torch.__version__} `DataLoader`: row by row from a map, {workers} workers",
            loader.__iter__,
        )


class LmdbBatches(Dataset):
    def __init__(self, data, folder):
        self.data, self.folder, self.env = data, folder, None

    def __len__(self):
        return self.data.rows

    def __getitems__(self, indices):
        import lmdb

        self.env = self.env or lmdb.open(
            str(self.folder), readonly=True, lock=False, readahead=False
        )
        with self.env.begin(buffers=True) as txn:
            rows = bytearray().join([txn.get(index.to_bytes(8, "big")) for index in indices])
        return torch.frombuffer(rows, dtype=torch.bfloat16).view(len(indices), -1)


@peer
def py_lmdb(data, folder):
    import lmdb

    with lmdb.open(str(folder), map_size=1 << 40, sync=False) as env:
        for first in range(0, data.rows, BATCH):
            with env.begin(write=True) as txn:
                for index, row in enumerate(np.asarray(data.array()[first : first + BATCH]), first):
                    txn.put(index.to_bytes(8, "big"), row.tobytes(), append=True)
    for workers in (CORES, 0):
        loader = DataLoader(
            LmdbBatches(data, folder),
            BATCH,
            shuffle=True,
            collate_fn=lambda rows: rows,
            **worker_options(workers),
        )
        yield (
            f"py-lmdb {version('lmdb')}: a value a row, a transaction a batch, {workers} workers",
            loader.__iter__,
        )


@contextlib.contextmanager
def workspace(data, name):
    """A folder for a peer's files. Its chatter goes to a log beside it, which stays if it fails."""
    warnings.simplefilter("ignore")
    torch.multiprocessing.set_start_method("fork", force=True)
    with (data.folder / "peers.log").open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    folder = data.folder / name
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


def measure(name, data):
    """The better of two epochs under the best settings, and those settings."""
    results = []
    with workspace(data, name) as folder:
        for settings, batches in PEERS[name](data, folder):
            os.sync()
            results += [
                (timed_pass(batches, data, patience=PATIENCE).rate, settings) for _ in range(2)
            ]
    return max(results)
