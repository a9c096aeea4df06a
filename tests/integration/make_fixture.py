"""make_fixture.py FOLDER writes a store in today's format, and what test_format.py expects of it.

Run it once for each new format. Never make the fixture of a released format again.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from support import DTYPES, Daemon, random_bits
from test_format import plain, plain_batches

LOADERS = [
    (1, {"batch_size": 8}),
    (2, {"batch_size": 5, "seed": 3, "window": 200, "ignore": {"tokens": [0]}, "drop_last": False}),
    (
        2,
        {
            "batch_size": 4,
            "shuffle": False,
            "keys": [0, 2, 5],
            "dtype": "float32",
            "fields": ["resid"],
        },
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


def describe_loader(cache, version, options):
    loader = cache.dataset("acts", version).rows(**options, framework="numpy")
    epochs = [plain_batches(loader), plain_batches(loader)]
    loader.set_epoch(1)
    return {
        "version": version,
        "options": options,
        "epochs": epochs,
        "state": loader.state_dict(step=1),
    }


def main(folder):
    with tempfile.TemporaryDirectory() as scratch:
        daemon = Daemon(Path(scratch))
        with daemon.connect() as cache:
            write(cache)
            expected = {
                "versions": [
                    describe_version(cache.dataset(*which))
                    for which in [("acts", 1), ("acts", 2), ("names", 1)]
                ],
                "loaders": [describe_loader(cache, *case) for case in LOADERS],
            }
        daemon.stop()
        shutil.copytree(
            daemon.store, folder / "store", ignore=shutil.ignore_patterns("*lock", "table-*")
        )
    (folder / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
