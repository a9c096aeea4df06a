"""Writes and reads locations with no daemon."""

import numpy as np

from latentd._remote import format, objects, publishing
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
        stored = [publishing.download(storage, index, n) for n in range(len(index.fields))]
        for place, sample in enumerate(objects.samples_of(index)):
            dims = iter(sample.dims)
            samples[sample.key] = {
                field.name: np.frombuffer(data[place], field.dtype).reshape(
                    [next(dims) for _ in range(field.rank)]
                )
                for field, data in zip(index.fields, stored, strict=True)
            }
    return samples
