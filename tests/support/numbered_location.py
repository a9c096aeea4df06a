"""Small locations whose parts a test chooses, and the fetchers that read them."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from support import is_alive, numbered_sample

from latentd._remote import format, objects
from latentd._remote.storage import Storage


class Location:
    """Publishes numbered samples with no daemon."""

    def __init__(self, url, options=None, *, layout="rows", rows=16, width=64, size_limit=0):
        self.url, self.options, self.rows, self.width = str(url), options, rows, width
        self.storage = Storage(url, options)
        self.manifest = format.Manifest(os.urandom(16), layout, '{"model":"m"}', size_limit)
        self.parts = []
        self.storage.create(format.manifest_name(0), self.manifest.to_bytes())

    def sample(self, key):
        return numbered_sample(
            key, self.rows(key) if callable(self.rows) else self.rows, self.width
        )

    def publish(self, *parts, finish=False):
        """One version, with a part for each list of keys."""
        indexes = [self._upload(keys) for keys in parts]
        self.parts += indexes
        manifest, lists = self.manifest.with_version(indexes)
        for name, content in lists.items():
            self.storage.put(name, content)
        self._amend(manifest, finished=manifest.version * finish)
        return self

    def drop(self, parts):
        """As a writer does under a size limit."""
        self._amend(self.manifest, dropped=parts)
        for name in [name for index in self.parts[:parts] for name in index.data_names]:
            self.storage.delete(name)

    def open(self, cache, *arguments, **options):
        return cache.dataset(self.url, *arguments, storage_options=self.options, **options)

    def _amend(self, manifest, **changes):
        self.manifest = replace(manifest, number=manifest.number + 1, **changes)
        name = format.manifest_name(self.manifest.number)
        assert self.storage.create(name, self.manifest.to_bytes())

    def _upload(self, keys):
        tensors = {key: list(self.sample(key).values()) for key in keys}
        samples = [
            objects.Sample(key, [*a.shape, *b.shape], a.nbytes + b.nbytes)
            for key, (a, b) in tensors.items()
        ]
        packer = objects.Packer(
            [format.Field("id", "int64", 1), format.Field("x", "float32", 2)],
            samples,
            lambda sample: [array.reshape(-1).view(np.uint8).data for array in tensors[sample.key]],
            self.manifest.layout,
        )
        for name, content in packer.objects().items():
            self.storage.put(name, content)
        self.storage.put(format.index_name(packer.index.id), packer.index.to_bytes())
        return packer.index


def fetchers(dataset):
    """The live processes that fetch this dataset, for any daemon."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_bytes().split(b"\0")
            if b"latentd._remote.fetcher" in words and dataset._local_name.encode() in words:
                found.append(int(process.name))
    return list(filter(is_alive, found))


def checked_ids(batches):
    """Each batch's ids, once its payload is seen to match them."""
    found = []
    for batch in batches:
        assert (np.asarray(batch["x"]) == np.asarray(batch["id"])[..., None]).all()
        found.append(batch["id"].tolist())
    return found
