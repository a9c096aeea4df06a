"""Random joins, views and mixtures of each other, against dicts of NumPy arrays."""

import itertools
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from clips import close_all, on_mesh
from support import flat, same_bits

import latentd

KEYS = 36


def length(key):
    return 1 + key % 4


@dataclass
class Model:
    dataset: latentd.Dataset
    variants: dict
    """For each key, all the dicts of fields that it may be served with."""
    metas: dict
    drawn: set

    @property
    def fields(self):
        return sorted(next(iter(self.variants.values()))[0])


class Maker:
    def __init__(self, cache, rng):
        self.cache, self.rng, self.numbers = cache, rng, itertools.count()

    def some(self, keys, share):
        keys = list(keys)
        return [key for key in keys if key in keys[:12] or self.rng.random() < share]

    def stored(self):
        number, rng = next(self.numbers), self.rng
        keys = rng.permutation(self.some(range(KEYS), rng.choice([0.8, 1]))).tolist()
        name, metas = f"f{number}", {key: {"from": number, str(number): key} for key in keys}
        encoding = {name: "int8"} if rng.random() < 0.3 else None
        with self.cache.writer(name, encoding=encoding) as writer:
            values = [rng.normal(size=(length(key), 6)).astype("f4") for key in keys]
            tokens = [10 * key + np.arange(length(key)) for key in keys]
            writer.add_batch({name: values, "tokens": tokens}, keys, metas.values())
        dataset = self.cache.dataset(name)
        if encoding:
            values = [dataset.read(key, "numpy")[name] for key in keys]
        variants = {
            key: [{name: own, "tokens": ids}]
            for key, own, ids in sorted(zip(keys, values, tokens, strict=True), key=lambda t: t[0])
        }
        return Model(dataset, variants, metas, set())

    def view(self, model):
        keys = self.some(model.variants, 0.7)
        variants = {key: model.variants[key] for key in keys}
        return Model(model.dataset.select(keys[::-1]), variants, model.metas, model.drawn)

    def join(self, left, right):
        rng, on = self.rng, None
        names = {name: f"r{next(self.numbers)}" for name in right.fields if name != "tokens"}
        partners = {key: [key] for key in left.variants if key in right.variants}
        if (kind := rng.choice(["equal", "equal", "mapped", "odds"])) != "equal":
            alike = {n: [key for key in right.variants if length(key) == n] for n in range(1, 5)}
            partners = {
                key: rng.choice(list(right.variants), 2, replace=False).tolist()
                if kind == "odds"
                else [int(rng.choice(alike[length(key)]))]
                for key in self.some(left.variants, 0.9)
            }
            on = partners if rng.random() < 0.5 else lambda key, meta: partners.get(key)
        missing = rng.choice(["drop", "empty"]) if len(partners) < len(left.variants) else "error"
        empty = dict.fromkeys(names, np.zeros((0, 6), "f4"))
        variants, metas = {}, {}
        for key in left.variants if missing == "empty" else partners:
            theirs = flat(right.variants[other] for other in partners.get(key, [])) or [empty]
            variants[key] = [
                own | {new: other[old] for old, new in names.items()}
                for own, other in itertools.product(left.variants[key], theirs)
            ]
            metas[key] = (right.metas[partners[key][0]] if key in partners else {}) | left.metas[
                key
            ]
        drawn = {new for old, new in names.items() if kind == "odds" or old in right.drawn}
        dataset = left.dataset.join(right.dataset, fields=names, on=on, missing=str(missing))
        return Model(dataset, variants, metas, left.drawn | drawn)

    def any(self, depth):
        if depth == 0:
            return self.stored()
        left, right = self.any(depth - 1), self.any(self.rng.integers(depth))
        model = self.join(left, right)
        return self.view(model) if self.rng.random() < 0.4 else model

    def twin(self, model):
        """One dataset that is written with all the fields."""
        with self.cache.writer(name := f"twin{next(self.numbers)}") as writer:
            for key, variants in model.variants.items():
                writer.add(variants[0], key)
        return self.cache.dataset(name)


def items_of(batch, kind):
    """Each real row or sample: its index, its position if it is a row, and its fields."""
    for index in range(batch.valid):
        if kind == "rows":
            fields = {name: batch[name][index] for name in batch}
        elif kind == "samples":
            fields = {name: batch[name][index, : batch.lengths[name][index]] for name in batch}
        else:
            ends = batch.cu_seqlens
            fields = {name: batch[name][slice(*ends[name][index : index + 2])] for name in batch}
        yield batch.sample_ids[index], batch.positions[index] if kind == "rows" else None, fields


def steps_of(loaders, kind):
    shares = [[list(items_of(batch, kind)) for batch in loader] for loader in loaders]
    each = loaders[0].accumulation_steps
    return [
        flat(flat(share[first : first + each] for share in shares))
        for first in range(0, len(shares[0]), each)
    ]


def comparable(steps):
    """A step's packs are dealt to the ranks in an order that depends on their number."""
    return [
        sorted((i, at, [(n, f[n].shape, f[n].tobytes()) for n in f]) for i, at, f in step)
        for step in steps
    ]


def options_for(kind, model, rng):
    fields, combine = model.fields, {}
    lined_up = [
        name
        for name in fields
        if name not in model.drawn
        and all(len(own[0][name]) == length(key) for key, own in model.variants.items())
    ]
    if len(layers := [name for name in lined_up if name != "tokens"]) > 1 and rng.random() < 0.6:
        combine = {"x": rng.permutation(layers).tolist()}
    options = {"seed": int(rng.integers(99)), "drop_last": False, "combine": combine}
    options |= {"window": int(rng.choice([600, 1 << 30])), "shuffle": bool(rng.random() < 0.8)}
    return (
        options
        | {
            "rows": {
                "global_batch_size": 12,
                "fields": lined_up,
                "skip_first": int(rng.integers(2)),
            },
            "samples": {"global_batch_size": 6, "pad": fields},
            "packs": {"max_tokens": 7, "packs_per_step": 6, "by": "tokens"},
        }[kind]
    )


def check_items(steps, models, options):
    listed = [(model, key) for model in models for key in model.variants]
    skipped = options.get("skip_first", 0)
    expected = {
        (index, position)
        for index, (_, key) in enumerate(listed)
        for position in (range(skipped, length(key)) if "skip_first" in options else [None])
    }
    assert {(index, position) for index, position, _ in flat(steps)} == expected
    for index, position, fields in flat(steps):
        model, key = listed[index]
        wanted = [
            own | {x: np.stack([own[n] for n in of], 1) for x, of in options["combine"].items()}
            for own in model.variants[key]
        ]
        at = slice(None) if position is None else position
        assert any(all(same_bits(fields[n], own[n][at]) for n in fields) for own in wanted)
    return len(expected)


@pytest.mark.parametrize("seed", range(24))
def test_every_loader_mesh_and_resume_agrees_with_the_model(daemon, cache, seed):
    maker = Maker(cache, rng := np.random.default_rng(seed))
    model = maker.any(1 + seed % 3)
    assert model.dataset.keys() == list(model.variants)
    for key, variants in model.variants.items():
        found = model.dataset.read(key, "numpy")
        assert any(all(same_bits(found[n], own[n]) for n in model.fields) for own in variants)
        assert model.drawn or model.dataset.meta(key) == model.metas[key]

    models = [model, maker.view(model)] if seed % 4 == 3 else [model]
    times = 2 if seed % 5 == 4 else 1

    def source(datasets):
        pairs = list(zip(datasets, [1, 2], strict=False))
        mixed = latentd.mix(pairs) if len(pairs) > 1 else datasets[0]
        return mixed.repeat(times) if times > 1 else mixed

    ours = source([each.dataset for each in models])
    twin = source([maker.twin(each) for each in models])
    for kind in ("rows", "samples", "packs"):
        options = options_for(kind, model, rng)
        (alone,) = on_mesh(getattr(ours, kind), **options)
        first, second = steps_of([alone], kind), steps_of([alone], kind)
        count = check_items(first, models, options)
        assert len(models) > 1 or len(flat(first)) == count * times
        if kind == "rows" or not model.drawn:
            plain = on_mesh(getattr(twin, kind), **options)
            assert comparable(steps_of(plain, kind)) == comparable(first)
            close_all(plain)

        alone.set_epoch(1)
        step = int(rng.integers(len(second) + 1))
        state = alone.state_dict(step * alone.accumulation_steps)
        if kind == "samples" and seed % 2:
            daemon.restart()
        again = pickle.loads(pickle.dumps(ours))
        ranks = on_mesh(getattr(again, kind), int(rng.choice([2, 3, 6])), **options)
        for loader in ranks:
            loader.load_state_dict(state)
        assert comparable(steps_of(ranks, kind)) == comparable(second[step:])
        close_all([alone, *ranks])
