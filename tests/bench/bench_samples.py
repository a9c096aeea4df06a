"""Whole samples of Wan's size, from the page cache."""

import io
import itertools
import math
import os
import statistics
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import peers
import torch
from harness import CORES, gigabytes, heading, isolated, program_output, report, report_rates
from torch.utils.data import DataLoader, Dataset

SHAPES = {"latent": (16, 24, 104, 60), "text": (512, 4096)}
SAMPLE_BYTES = 2 * sum(map(math.prod, SHAPES.values()))
ROUNDS = 7


@dataclass(frozen=True)
class Clips:
    """Random f16 samples, in one flat file that every contender's own format is made from."""

    folder: Path
    count: int

    @property
    def path(self):
        return self.folder / "clips"

    def make(self):
        block = torch.randn(SAMPLE_BYTES // 2).half().numpy()
        with self.path.open("wb") as file:
            for index in range(self.count):
                file.write(np.roll(block, index))
            os.fsync(file.fileno())

    def __iter__(self):
        for row in np.memmap(self.path, np.float16, "c").reshape(self.count, -1):
            parts = torch.from_numpy(row).split([math.prod(shape) for shape in SHAPES.values()])
            yield {
                name: part.view(SHAPES[name]).clone()
                for name, part in zip(SHAPES, parts, strict=True)
            }


def rate(batches, clips):
    start, count = time.perf_counter(), 0
    for batch in itertools.islice(batches, clips.count):
        count += batch["latent"].numel() // math.prod(SHAPES["latent"])
    assert count == clips.count
    return count * SAMPLE_BYTES / (time.perf_counter() - start)


class Files(Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        from safetensors.torch import load_file

        return load_file(self.paths[index])


def safetensors_files(clips, folder):
    from safetensors.torch import save_file

    paths = [folder / f"{index}.safetensors" for index in range(clips.count)]
    for sample, path in zip(clips, paths, strict=True):
        save_file(sample, path)
    for workers in (0, CORES):
        loader = DataLoader(Files(paths), shuffle=True, **peers.worker_options(workers))
        yield (
            f"safetensors {version('safetensors')} under `DataLoader`: {workers} workers",
            loader.__iter__,
        )


def write_tars(clips, folder, suffix):
    import webdataset

    with webdataset.ShardWriter(
        str(folder / f"{suffix}-%03d.tar"), maxcount=16, verbose=0
    ) as writer:
        for index, sample in enumerate(clips):
            members = {
                f"{name}.{suffix}": value.numpy() if suffix == "npy" else value
                for name, value in sample.items()
            }
            writer.write({"__key__": f"{index:06}"} | members)
    return sorted(folder.glob(f"{suffix}-*.tar"))


def decode(sample):
    """Gives a batch of one, without the copy that stacking would make."""
    if "latent.pth" in sample:
        return {name: torch.load(io.BytesIO(sample[f"{name}.pth"]))[None] for name in SHAPES}
    return {
        name: torch.from_numpy(np.load(io.BytesIO(sample[f"{name}.npy"])))[None] for name in SHAPES
    }


def web_dataset(clips, folder):
    import webdataset

    for suffix in ("pth", "npy"):
        paths = write_tars(clips, folder, suffix)
        for workers in (0, CORES):
            samples = (
                webdataset.WebDataset(list(map(str, paths)), shardshuffle=100)
                .shuffle(8, initial=8)
                .map(decode)
            )
            loader = DataLoader(samples, batch_size=None, **peers.worker_options(workers))
            yield (
                f"WebDataset {version('webdataset')}: {suffix}, {workers} workers",
                loader.__iter__,
            )
        for path in paths:
            path.unlink()


def energon(clips, folder):
    from megatron import energon

    paths = write_tars(clips, folder, "npy")
    energon.BaseWebdatasetFactory.prepare_dataset(
        folder, [path.name for path in paths], split_parts_ratio=[("train", 1)], workers=1
    )
    (folder / ".nv-meta/dataset.yaml").write_text(
        "__module__: megatron.energon\n__class__: CrudeWebdataset\n"
    )

    @energon.stateless
    def cook(sample):
        return decode(sample)

    class Encoder(energon.TaskEncoder):
        decoder = None
        cookers = [energon.Cooker(cook)]

    for workers in (0, CORES):
        config = energon.WorkerConfig(rank=0, world_size=1, num_workers=workers)
        samples = energon.get_train_dataset(
            folder,
            worker_config=config,
            batch_size=None,
            shuffle_buffer_size=8,
            max_samples_per_sequence=None,
            task_encoder=Encoder(),
        )
        batches = iter(energon.get_loader(samples))
        yield (
            f"Energon {version('megatron-energon')}: npy, {workers} workers",
            lambda batches=batches: batches,
        )


def best_of(peer, clips):
    with peers.workspace(clips, peer.__name__) as folder:
        results = []
        for settings, batches in peer(clips, folder):
            os.sync()
            results.append((max(rate(batches(), clips) for _ in range(3)), settings))
        return max(results)


def run(cache, folder, size, with_peers):
    heading(f"Samples of Wan's size, {SAMPLE_BYTES / 1e6:.1f} MB each")
    clips = Clips(folder, max(size // SAMPLE_BYTES, 32))
    clips.make()
    with cache.writer("wan") as writer:
        for sample in clips:
            writer.add(sample)
    dataset = cache.dataset("wan")
    loaders = [dataset.samples(1), dataset.packs(37440, patch=(1, 2, 2))]

    def epoch(loader):
        loader.set_epoch(loader.epoch + 1)  # So that it starts with an empty ring.
        return rate(iter(loader), clips)

    rounds = [
        [*map(epoch, loaders), *program_output("copy_limit", clips.path, SAMPLE_BYTES, CORES)]
        for _ in range(ROUNDS)
    ]
    stacked, patched, limit = (statistics.median(column) for column in zip(*rounds, strict=True))
    report("latentd", gigabytes(stacked))
    report_rates("Over the best sequential copy", stacked, limit, at_least=0.8)
    report_rates("The same, as packs of Wan's tokens", patched, limit)
    report_rates("The same, as stored, in the first epoch", rounds[0][0], limit, at_least=0.7)
    for loader in loaders:
        loader.close()
    cache.remove("wan")
    for peer in (safetensors_files, web_dataset, energon) if with_peers else ():
        theirs, settings = isolated(best_of, peer, clips)
        report_rates(f"Over {settings}", stacked, theirs, at_least=3)
    clips.path.unlink()
