"""make_fixture.py FOLDER writes a store in today's format, and what test_format.py expects of it.

Run it once for each new format, with PYTHONPATH=tests/support. Never make the fixture of a released
format again.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from support import DTYPES, Daemon, random_bits
from test_format import open_loader, plain, plain_batches, settings_of

FIRST, SECOND, LOG = (
    [[name, version, None]] for name, version in [("acts", 1), ("acts", 2), ("log", None)]
)
MIXED = [["acts", 1, 0.7], ["clips", 1, 0.3]]
LOADERS = [
    ("rows", FIRST, {"batch_size": 8}),
    (
        "rows",
        SECOND,
        {"batch_size": 5, "seed": 3, "window": 200, "ignore": {"tokens": [0]}, "drop_last": False},
    ),
    (
        "rows",
        SECOND,
        {
            "batch_size": 4,
            "shuffle": False,
            "keys": [0, 2, 5],
            "dtype": "float32",
            "fields": ["resid"],
        },
    ),
    ("samples", [["clips", 1, None]], {"batch_size": 2, "seed": 1}),
    ("samples", FIRST, {"batch_size": 2, "pad": ["resid", "tokens"], "drop_last": False}),
    ("packs", [["clips", 1, None]], {"max_tokens": 9, "packs_per_step": 2, "balance": "attention"}),
    ("packs", FIRST, {"max_tokens": 24, "padded": True, "pad_multiple": 4}),
    ("rows", MIXED, {"batch_size": 16, "ignore": {"tokens": [1]}}),
    ("rows", MIXED, {"batch_size": 32, "shuffle": False}),
    ("samples", MIXED, {"batch_size": 8, "pad": ["resid", "tokens"]}),
    ("packs", MIXED, {"max_tokens": 64, "fields": ["tokens"]}),
    (
        "rows",
        LOG,
        {"batch_size": 4, "follow": True, "window": 96, "cursor": "job", "ignore": {"tokens": [2]}},
    ),
]


def write(cache):
    rng = np.random.default_rng(0)

    def sequence(rows):
        return {
            "resid": rng.normal(size=(rows, 4)).astype(ml_dtypes.bfloat16),
            "tokens": rng.integers(5, size=rows),
        }

    with cache.writer("acts", {"model": "example", "layer": 1}) as writer:
        for key in (3, -1, 0, 5, 2, 1):
            writer.add(sequence(7 + key), key, {"n": key}, mask=rng.random(7 + key) < 0.8)
        writer.commit()
        writer.replace(sequence(3), 2)
        writer.remove(1)
        writer.commit()
        writer.add(sequence(2), 100)
        writer.close()
    with cache.writer("clips") as writer:
        for key in range(12):
            writer.add(sequence(2 + key % 3), f"clip {key}")
        writer.commit()
        writer.remove("clip 0")
    cache.share("clips", read=[1234], write=["@2345"])
    cache.set_quota("clips", 1 << 30)
    with cache.writer("log", size_limit=1 << 30) as writer:
        for key in (4, 5, 0, 2, 1):
            writer.add(sequence(6), key)
            if key in (5, 1):
                writer.commit()
        writer.finish()
    with cache.writer("names", allow_nonfinite=True) as writer:
        for key in ("é", "", "k" * 500 + "b", "k" * 500 + "a"):
            writer.add(
                {str(rank): random_bits(rng, (2,) * rank, DTYPES[-1 - rank]) for rank in range(3)},
                key,
            )


def describe_version(dataset):
    samples = [[key, dataset.meta(key), plain(dataset.read(key, "numpy"))] for key in dataset]
    return {
        name: getattr(dataset, name) for name in ("name", "version", "digest", "fingerprint")
    } | {"samples": samples}


def describe_loader(cache, kind, parts, options):
    case = {"kind": kind, "parts": parts, "options": options}
    loader = open_loader(cache, case)
    epochs, taken = [plain_batches(loader), plain_batches(loader)], loader.accumulation_steps
    loader.set_epoch(1)
    return case | {"epochs": epochs, "taken": taken, "state": loader.state_dict(step=taken)}


def main(folder):
    with tempfile.TemporaryDirectory() as scratch:
        daemon = Daemon(Path(scratch))
        with daemon.connect() as cache:
            write(cache)
            expected = {
                "versions": [
                    describe_version(cache.dataset(*which))
                    for which in [("acts", 1), ("acts", 2), ("names", 1), ("clips", 1)]
                ],
                "loaders": [describe_loader(cache, *case) for case in LOADERS],
                "settings": {name: settings_of(cache, name) for name in ("clips", "log")},
            }
        daemon.stop()
        shutil.copytree(
            daemon.store,
            folder / "store",
            ignore=shutil.ignore_patterns("*lock", "table-*", "*.sock"),
        )
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
