"""make_location_fixture.py FOLDER writes locations in today's format, and what they should hold.

Run it once for each new format, with PYTHONPATH=tests/support. Never make the fixture of a released
format again.
"""

import json
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from locations import described, sample
from support import Daemon

from latentd._remote import objects, publishing
from latentd._remote.storage import Storage


def write_rows(cache, place):
    """Dealt objects of several pages, masks, meta, replacements, removals, a list and an end."""
    objects.BLOCK_BYTES, objects.EXTENT_BYTES = 1000, 9000
    with cache.writer(place, {"model": "toy", "layer": 3}) as writer:
        for key in range(-2, 20):
            mask = sample(key)["tokens"] % 4 > 0 if key % 3 == 0 else None
            writer.add(sample(key), key, {"é": key} if key % 2 else None, mask=mask)
        writer.commit()
        writer.replace(sample(4, seed=1), 4)
        writer.remove([0, 7])
    storage, empty = Storage(place), objects.removal()
    publishing.put_index(storage, empty)
    manifest = publishing.existing(storage)
    publishing.publish(storage, manifest, [publishing.Pending(empty, manifest.part_count)] * 256)
    with cache.writer(place) as writer:
        writer.add(sample(20))
        writer.finish()


def write_samples(cache, place):
    """String keys, stamps, and a field with no bytes."""

    def encode(keys):
        return [
            {
                "latent": sample(key)["acts"][:, :6].reshape(-1, 2, 3).astype(ml_dtypes.bfloat16),
                "none": np.zeros((0, 2), np.int8),
            }
            for key in keys
        ]

    keys = [f"clips/é{number}" for number in range(6)]
    cache.fill(place, keys, encode, stamps=keys, layout="samples", progress=False)
    cache.fill(place, keys[1:], encode, prune=True, progress=False)


def main(folder):
    with tempfile.TemporaryDirectory() as scratch:
        daemon = Daemon(Path(scratch))
        try:
            with daemon.connect() as cache:
                write_rows(cache, folder / "rows")
                write_samples(cache, folder / "samples")
                expected = {name: described(cache, folder / name) for name in ("rows", "samples")}
        finally:
            daemon.stop()
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
