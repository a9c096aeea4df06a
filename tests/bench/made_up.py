"""A location of any size, with real manifests and indexes but next to no data.

Its samples have the field "x", whose objects do not exist, and "mark", with a zero for each row.
A loader of "mark" alone has the order that one of "x" would have.
"""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from latentd._remote import format
from latentd._remote.objects import Packer, Sample

FIELDS = (format.Field("mark", "uint8", 1), format.Field("x", "bfloat16", 2))


def write(put, samples, tokens, width):
    """Calls `put(name, content)` for each object, and gives the number of parts."""
    size = tokens * (1 + 2 * width)
    each = format.MAX_PART_BYTES // size
    marks = [Sample(key, [tokens], tokens) for key in range(each)]
    marks = Packer(FIELDS[:1], marks, lambda _: [memoryview(bytes(tokens))], "samples")
    both = [Sample(key, [tokens, tokens, width], size, bytes(16)) for key in range(each)]
    model = Packer(FIELDS, both, None, "rows").index
    parts = [
        dataclasses.replace(
            model,
            objects=(marks.index.objects[0], os.urandom(16)),
            keys=np.arange(first, first + each),
            hashes=os.urandom(16 * each),
        )
        for first in range(0, samples, each)
    ]
    empty = format.Manifest(os.urandom(16), "rows")
    full, objects = dataclasses.replace(empty, number=1).with_version(parts)
    objects |= marks.objects()
    objects |= {format.manifest_name(each.number): each.to_bytes() for each in (empty, full)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(put, objects, objects.values()))
        list(pool.map(lambda part: put(format.index_name(part.id), part.to_bytes()), parts))
    return len(parts)
