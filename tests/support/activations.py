"""Made-up activations, whose channels differ in mean and scale as a language model's do."""

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
TYPICAL_LOSS = {"int8": 3.5e-5, "int6": 5.6e-4, "int4": 9e-3}


def activations(key, rows=40, shape=(70,), dtype=BF16, model=0):
    channels = np.random.default_rng([model, *shape])
    means, scales = channels.normal(0, 2, shape), np.exp(channels.normal(0, 1, shape))
    noise = np.random.default_rng([model, key, 1]).normal(size=(rows, *shape))
    return (means + scales * noise).astype(dtype)


def sample(key, **options):
    x = activations(key, **options)
    return {"id": np.arange(len(x)) + 1000 * key, "x": x}


def write(cache, name, keys=range(24), encoding="int8", rows=lambda key: 70 + key % 5, **options):
    with cache.writer(name, encoding=encoding and {"x": encoding}) as writer:
        for key in keys:
            writer.add(sample(key, rows=rows(key), **options), key)
    return cache.dataset(name)


def unexplained(decoded, given):
    decoded, given = np.asarray(decoded, float), np.asarray(given, float)
    return ((decoded - given) ** 2).sum() / ((given - given.mean(0)) ** 2).sum()


def contents(dataset):
    return {
        key: {
            name: (x.dtype, x.shape, x.tobytes()) for name, x in dataset.read(key, "numpy").items()
        }
        for key in dataset
    }


def shown_loss(cache, name):
    return next(f for f in cache.show(name)["fields"] if f["name"] == "x")["unexplained_variance"]
