"""Writes and reads locations with no daemon, and compares datasets."""

import hashlib

import numpy as np

from latentd._remote import format, objects, publishing, readers
from latentd._remote.storage import Storage


def packer(samples, layout="rows"):
    """`samples` maps keys to dicts of NumPy arrays."""
    first = next(iter(samples.values()))
    names = sorted(first)
    fields = [format.Field(name, first[name].dtype.name, first[name].ndim) for name in names]
    listed = [
        objects.Sample(
            key,
            [length for name in names for length in sample[name].shape],
            sum(tensor.nbytes for tensor in sample.values()),
        )
        for key, sample in samples.items()
    ]

    def payload(sample):
        return [memoryview(samples[sample.key][name].tobytes()) for name in names]

    return objects.Packer(fields, listed, payload, layout)


def publish(location, *parts, removed=(), layout="rows", finish=False, storage_options=None):
    """Adds one version, with a part for each dict of samples, and gives its manifest."""
    storage = Storage(location, storage_options)
    manifest = publishing.open_location(storage, layout=layout)
    indexes = objects.removals(removed)
    for index in indexes:
        publishing.put_index(storage, index)
    with publishing.Uploader(storage) as uploader:
        indexes += [uploader.start(packer(samples, layout)) for samples in parts]
    pending = [publishing.Pending(index, manifest.part_count) for index in indexes]
    return publishing.publish(storage, manifest, pending, finish=finish)


def read(location, storage_options=None):
    """The newest version, as `publish` takes a part."""
    storage = Storage(location, storage_options)
    samples = {}
    for part in format.read_indexes(storage, publishing.existing(storage)):
        index = part.index
        for key in index.removed.tolist():
            samples.pop(key, None)
        stored = [readers.download(storage, index, n) for n in range(len(index.fields))]
        for place, sample in enumerate(objects.samples_of(index)):
            dims = iter(sample.dims)
            samples[sample.key] = {
                field.name: np.frombuffer(data[place], field.dtype).reshape(
                    [next(dims) for _ in range(field.rank)]
                )
                for field, data in zip(index.fields, stored, strict=True)
            }
    return samples


def sample(key, seed=0):
    """Shapes differ, and some tensors are empty."""
    rng = np.random.default_rng([seed, *str(key).encode()])
    rows = rng.integers(0, 24)
    return {
        "acts": rng.random((rows, 64), np.float32),
        "label": np.asarray(rng.integers(9)),
        "tokens": rng.integers(0, 99, rows, np.int32),
    }


def counts(location, storage_options=None):
    """The samples of each published part."""
    storage = Storage(location, storage_options)
    return [part.index.count for part in format.read_indexes(storage, publishing.existing(storage))]


def staged(cache):
    return [
        entry
        for entry in cache.status()["datasets"]
        if entry["name"].startswith("latentd-staging:")
    ]


def contents(dataset):
    """All that a copy must keep."""
    return [
        (
            key,
            dataset.meta(key),
            bytes(dataset._read(key, payload=False).struct.stamp),
            {
                name: (tensor.dtype.name, tensor.shape, tensor.tobytes())
                for name, tensor in dataset.read(key, "numpy", with_info=True).items()
            },
        )
        for key in dataset
    ]


def described(cache, location):
    """Every version of a location, as JSON data."""
    shown = cache.show(location)
    versions = [cache.dataset(location, number + 1) for number in range(shown["version"])]
    return {name: shown[name] for name in ("fingerprint", "layout", "finished")} | {
        "versions": [
            {
                "digest": dataset.digest,
                "samples": len(dataset),
                "contents": hashlib.sha256(repr(contents(dataset)).encode()).hexdigest(),
            }
            for dataset in versions
        ]
    }
