"""Datasets of whole samples, and a plain NumPy account of what their batches should hold."""

import numpy as np
from support import flat

import latentd

SIZES = [(1, 4, 6), (3, 4, 4), (2, 6, 2)]


def clip(index, channels=3):
    rng = np.random.default_rng(index)
    return {
        "latent": rng.normal(size=(channels, *SIZES[index % 5 % 3])).astype(np.float32),
        "text": rng.normal(size=(1 + index % 7, 5)).astype(np.float16),
        "index": np.int64(index),
    }


def write_clips(cache, count=40, name="clips", channels=3):
    with cache.writer(name) as writer:
        for index in range(count):
            writer.add(
                clip(index, channels), f"clip-{index:03}", {"n": index} if index % 2 else None
            )
    return cache.dataset(name)


def write_texts(cache, lengths, name="texts"):
    """Token i of sample k is k * 10000 + i, and every third token counts."""
    tokens = [key * 10000 + np.arange(length) for key, length in enumerate(lengths)]
    with cache.writer(name) as writer:
        writer.add_batch(
            {"tokens": tokens, "counts": [ids % 3 == 0 for ids in tokens]}, range(len(tokens))
        )
    return cache.dataset(name)


def tokens_of(latent, patch):
    (channels, frames, height, width), (t, h, w) = latent.shape, patch
    cut = latent.reshape(channels, frames // t, t, height // h, h, width // w, w)
    return cut.transpose(1, 3, 5, 2, 4, 6, 0).reshape(-1, t * h * w * channels)


def on_mesh(make, data=1, context=1, **options):
    """The loaders of all ranks, with the context rank varying fastest."""
    return [
        make(mesh=latentd.Mesh((d, data), (c, context)), framework="numpy", **options)
        for d in range(data)
        for c in range(context)
    ]


def real_keys(batch):
    return batch.sample_keys[: batch.valid]


def global_steps(loaders):
    """The rest of an epoch: each step's batches as lists of keys, rank after rank."""
    per_step = loaders[0].accumulation_steps
    shares = [[real_keys(batch) for batch in loader] for loader in loaders]
    assert len({len(share) for share in shares}) == 1
    starts = range(0, len(shares[0]), per_step)
    return [flat(share[first : first + per_step] for share in shares) for first in starts]


def close_all(loaders):
    for loader in loaders:
        loader.close()
