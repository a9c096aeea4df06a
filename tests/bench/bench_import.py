"""Importing each format beside a copy of its files with fsync, and the importer's memory."""

import io
import json
import os
import pickle
import re
import shutil
import statistics
import tarfile
import time
from pathlib import Path

import numpy as np
import torch
from harness import gigabytes, heading, isolated, report, report_rates

ROUNDS = 3
TOKENS, WIDTH = 256, 768
PART_BYTES = 100_000_000
"""Each writer below adds about this much to its folder."""


def sequences(dtype):
    count = PART_BYTES // (TOKENS * WIDTH * dtype.itemsize)
    return torch.randn(1, TOKENS, WIDTH).to(dtype).expand(count, -1, -1).contiguous()


def llamascopium(folder, parts):
    from safetensors.torch import save_file

    rows = sequences(torch.bfloat16)
    tokens = torch.ones(rows.shape[:2], dtype=torch.int64)
    chunk = {"activation": rows, "tokens": tokens, "mask": tokens > 0, "attention_mask": tokens + 0}
    for part in range(parts):
        save_file(chunk, folder / f"chunk-{part:08}.safetensors")


def saelens(folder, parts):
    import pyarrow as pa

    rows = sequences(torch.float32).numpy()
    column = pa.array(rows.ravel())
    for length in (WIDTH, TOKENS):
        column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, length, np.int32), column)
    ids = pa.FixedSizeListArray.from_arrays(np.ones(len(rows) * TOKENS, np.int32), TOKENS)
    batch = pa.record_batch({"resid": column, "token_ids": ids})
    with pa.ipc.new_stream(str(folder / "data.arrow"), batch.schema) as writer:
        for _ in range(parts):
            writer.write_batch(batch)
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data.arrow"}]}))


def saev(folder, parts):
    rows = sequences(torch.float32).numpy()
    with (folder / "acts000000.bin").open("wb") as file:
        for _ in range(parts):
            file.write(rows)
    metadata = {"layers": [-2], "content_tokens_per_example": TOKENS - 1, "cls_token": True}
    metadata |= {"d_model": WIDTH, "n_examples": parts * len(rows)}
    metadata |= {"max_tokens_per_shard": parts * len(rows) * TOKENS}
    (folder / "metadata.json").write_text(json.dumps(metadata))


def wan(folder, parts):
    torch.save(torch.randn(16, 21, 60, 104).half(), latents := io.BytesIO())
    members = {
        "json": json.dumps({"caption": "a cat"}).encode(),
        "pickle": pickle.dumps(torch.randn(226, 4096).half()),
        "pth": latents.getvalue(),
    }
    with tarfile.open(folder / "shard-rank00-000000.tar", "w") as archive:
        for key in range(parts * PART_BYTES // sum(map(len, members.values()))):
            for suffix, data in members.items():
                header = tarfile.TarInfo(f"{key:06}.{suffix}")
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))


def npy(folder, parts):
    rows = torch.randn(TOKENS, WIDTH).numpy()
    for key in range(parts * PART_BYTES // rows.nbytes):
        np.save(folder / f"{key}.npy", rows)


FORMATS = {
    "llamascopium's safetensors": llamascopium,
    "SAELens's Arrow": saelens,
    "saev's shards": saev,
    "Wan's WebDataset": wan,
    "A folder of .npy": npy,
}


def copy(source, target):
    """Each file is synced at the end, so that the disk can work on one while the next is copied."""
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for path in [*target.iterdir(), target]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def seconds(work, *arguments, **options):
    os.sync()
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def growth(cache, source):
    """How far an import raises this process's peak of resident memory, mapped files included."""

    def mebibytes(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = mebibytes("VmRSS")
    cache.import_(source, "imported", progress=False)
    cache.remove("imported")
    return mebibytes("VmHWM") - before


def growths(cache, sources):
    return [growth(cache, source) for source in sources]


def run(cache, folder, size):
    heading("Importing, with the files in the page cache")
    # A quarter of it must fill the writer's ring, which is most of the memory.
    parts = 4 * max(2, size // (4 * PART_BYTES))
    small, source, target = (folder / name for name in ("quarter", "source", "copy"))
    for name, write in FORMATS.items():
        for path, count in ((small, parts // 4), (source, parts)):
            path.mkdir()
            write(path, count)
        total = sum(path.stat().st_size for path in source.iterdir())
        ours, copies = [], []
        for _ in range(ROUNDS):
            copies.append(total / seconds(copy, source, target))
            shutil.rmtree(target)
            ours.append(total / seconds(cache.import_, source, "imported", progress=False))
            cache.remove("imported")
        medians = statistics.median(ours), statistics.median(copies)
        report_rates(f"{name} over a copy with fsync", *medians, at_least=0.7)
        report(
            "Its slowest and fastest copy", f"{gigabytes(min(copies))}, {gigabytes(max(copies))}"
        )
        once, fourfold = isolated(growths, cache, [small, source])
        report(
            f"Its peak of memory at {total / 4e9:.1f} and {total / 1e9:.1f} GB; growth in MiB",
            f"{once:.0f} and {fourfold:.0f} MiB; {fourfold - once:.0f}",
            fourfold - once,
            at_most=16,
        )
        shutil.rmtree(small)
        shutil.rmtree(source)
