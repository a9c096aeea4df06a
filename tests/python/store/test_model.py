"""Seeded histories that cross the features, checked against model.py after every step.

LATENTD_MODEL_SEEDS=500 runs that many. A seed fixes the steps, but not how the writers interleave.
"""

import os
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import model
import pytest
from support import flat, same_bits

import latentd

SEEDS = int(os.environ.get("LATENTD_MODEL_SEEDS", "4"))
KEYS, ANCHORS, PACKS_PER_STEP = 96, 8, 4
"""The first few keys are never removed, masked or unselected, so that every loader has a batch."""


def together(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


@dataclass(frozen=True)
class Part:
    """A version, or a view of it."""

    name: str
    version: int
    keys: tuple | None


@dataclass(frozen=True)
class Job:
    parts: tuple
    weights: tuple
    kind: str
    options: dict
    epoch: int


class History:
    def __init__(self, daemon, cache, folder, seed):
        self.daemon, self.cache, self.folder = daemon, cache, folder
        self.rng = random.Random(seed)
        self.samples = model.Samples(self.rng)
        self.keys = [f"é/{n}" if seed % 2 else 7 * n - 20 for n in range(KEYS)]
        self.anchors = self.keys[:ANCHORS]
        self.stores, self.digests, self.saved = {}, {}, []
        for name in "ab":
            store = self.stores[name] = model.Store()
            with cache.writer(name) as writer:
                for key in self.anchors:
                    store.put(key, sample := self.sample(key))
                    writer.add(model.tensors(sample.written), key, sample.meta)
            self.committed(name)

    def sample(self, key, masked=False):
        if key in self.anchors:
            return self.samples.new(self.rng.randint(5, 20))
        return self.samples.new(self.rng.choice([1, 2, 3, 8, 8, 30]), masked)

    def name(self):
        return self.rng.choice(sorted(self.stores))

    def some(self, keys, share):
        return [key for key in keys if key in self.anchors or self.rng.random() < share]

    def check(self, dataset, content):
        assert dataset.keys() == sorted(content)
        assert dataset.num_rows == sum(len(sample.ids) for sample in content.values())
        for key, sample in content.items():
            ours, expected = dataset.read(key, "numpy"), model.tensors(sample.ids)
            assert ours.keys() == expected.keys()
            assert all(same_bits(ours[name], expected[name]) for name in expected), key
            assert dataset.meta(key) == sample.meta
        assert self.digests.setdefault(model.identity(content), dataset.digest) == dataset.digest
        assert len(set(self.digests.values())) == len(self.digests)

    def committed(self, name):
        store, dataset = self.stores[name], self.cache.dataset(name)
        self.check(dataset, store.content)
        assert store.versions.setdefault(dataset.version, dict(store.content)) == store.content

    # Writing

    def write(self):
        """Writers change their own keys, and all add one key with the same bytes."""
        rng, store = self.rng, self.stores[name := self.name()]
        before, count = dict(store.content), rng.choice([2, 8, 32])
        keys = rng.sample(self.keys, rng.randint(count, KEYS))
        common = {key: self.sample(key) for key in keys[:1] if key not in before}
        changes = {
            key: None
            if key in before and key not in self.anchors and rng.random() < 0.4
            else self.sample(key, masked=rng.random() < 0.5)
            for key in keys[1:]
        }
        plans = [
            (list(changes.items())[n::count], rng.random() < 0.5, rng.random() < 0.3)
            for n in range(count)
        ]
        # The daemon may die while every writer has samples that are not flushed.
        barrier = threading.Barrier(count, self.daemon.restart if rng.random() < 0.3 else None)

        def work(plan):
            own, batched, commits = plan
            with self.daemon.connect(timeout=20) as cache:
                writer = cache.writer(name)
                try:
                    for key, sample in common.items():
                        writer.add(model.tensors(sample.written), key, sample.meta)
                    change(writer, dict(own), before, batched)
                finally:
                    barrier.wait(60)
                return writer.commit() if commits else writer.close()

        meanwhile = set(filter(None, together(work, plans)))
        for key, sample in (changes | common).items():
            store.put(key, sample) if sample else store.remove(key)
        with self.cache.writer(name) as writer, pytest.raises(latentd.ConflictError):
            writer.add(model.tensors([-1]), self.anchors[0])
        self.committed(name)
        # A version from the middle has, for each key, its old sample or its new one.
        for version in meanwhile - store.versions.keys():
            dataset, content = self.cache.dataset(name, version), {}
            for key in dataset:
                both = filter(None, [before.get(key), store.content.get(key)])
                content[key] = {sample.note: sample for sample in both}[dataset.meta(key)["note"]]
            assert content.keys() >= before.keys() & store.content.keys()
            self.check(dataset, content)
            store.versions[version] = content

    def fill(self):
        rng, store = self.rng, self.stores[name := self.name()]
        stamps = {key: rng.choice([None, 1, 1, 1, 2]) for key in self.some(self.keys, 0.6)}
        fresh = {key: self.sample(key) for key in store.stale(stamps)}
        options = {"stamps": stamps, "prune": rng.random() < 0.4, "batch_size": rng.randint(1, 5)}
        encoded = []

        def encode(keys):
            encoded.extend(keys)
            return [(model.tensors(fresh[key].written), fresh[key].meta) for key in keys]

        def work(_):
            with self.daemon.connect(timeout=20) as cache:
                return cache.fill(name, list(stamps), encode, progress=False, **options).digest

        digests = together(work, range(rng.choice([1, 4])))
        assert sorted(encoded) == sorted(fresh)
        for key, sample in fresh.items():
            store.put(key, sample, stamps[key])
        for key in store.content.keys() - stamps.keys() if options["prune"] else ():
            store.remove(key)
        self.committed(name)
        view = self.cache.dataset(name).select(list(stamps))
        self.check(view, {key: store.content[key] for key in stamps})
        assert set(digests) == {view.digest}

    # Keeping

    def compact(self):
        store, drop = self.stores[name := self.name()], self.rng.random() < 0.3
        result = self.daemon.ctl("compact", name, "--memory=2M", *["--drop-old-versions"] * drop)
        assert result.returncode == 0, result.stderr
        for version in sorted(store.versions)[:-1] if drop else ():
            del store.versions[version]
            with pytest.raises(latentd.NotFoundError):
                self.cache.dataset(name, version)
        for version in self.rng.choices(sorted(store.versions), k=2):
            self.check(self.cache.dataset(name, version), store.versions[version])

    def transfer(self):
        """The copy is written to, filled and mixed like any other dataset."""
        store, copy = self.stores[name := self.name()], f"copy-{len(self.stores)}"
        self.cache.export(name, self.folder / copy, progress=False)
        self.cache.import_(self.folder / copy, copy, progress=False)
        self.stores[copy] = model.Store(dict(store.content), dict(store.stamps))
        self.committed(copy)

    # Reading

    def part(self):
        store = self.stores[name := self.name()]
        version = self.rng.choice([store.newest, *sorted(store.versions)[-2:], min(store.versions)])
        keys = self.some(sorted(store.versions[version]), 0.5)
        return Part(name, version, tuple(keys) if self.rng.random() < 0.4 else None)

    def content(self, part):
        whole = self.stores[part.name].versions[part.version]
        return whole if part.keys is None else {key: whole[key] for key in part.keys}

    def job(self, kind):
        rng = self.rng
        parts = tuple(self.part() for _ in range(rng.choice([1, 1, 2, 3])))
        options = {"seed": rng.randrange(99), "shuffle": rng.random() < 0.8, "drop_last": False}
        if kind == "packs":
            options |= {"max_tokens": rng.choice([30, 70]), "packs_per_step": PACKS_PER_STEP}
        else:
            options["global_batch_size"] = rng.choice([12, 32] if kind == "rows" else [4, 8])
            options["drop_last"] = len(parts) == 1 and rng.random() < 0.5
        if kind == "rows":
            options["window"] = rng.choice([1 << 10, 1 << 30])
            options |= (
                {"ignore": {"token": [rng.randrange(model.TOKENS)]}} if rng.random() < 0.5 else {}
            )
        if kind == "samples" and (options["drop_last"] or rng.random() < 0.5):
            options["pad"] = ["id", "token", "x"]
        return Job(parts, tuple(rng.randint(1, 3) for _ in parts), kind, options, rng.randrange(3))

    def loaders(self, job, ranks):
        datasets = [self.cache.dataset(part.name, part.version) for part in job.parts]
        datasets = [
            dataset if part.keys is None else dataset.select(part.keys)
            for dataset, part in zip(datasets, job.parts, strict=True)
        ]
        pairs = list(zip(datasets, job.weights, strict=True))
        make = getattr(latentd.mix(pairs) if len(pairs) > 1 else datasets[0], job.kind)
        meshes = [latentd.Mesh(data=(rank, ranks)) for rank in range(ranks)]
        return [make(mesh=mesh, framework="numpy", **job.options) for mesh in meshes]

    def read(self, kind):
        """One rank's epoch fits the model, and several ranks get the same through a restart."""
        job = self.job(kind)
        contents = [self.content(part) for part in job.parts]
        [alone], several = self.loaders(job, 1), self.loaders(job, self.rng.choice([2, 4]))
        for loader in (alone, *several):
            loader.set_epoch(job.epoch)
        expected = list(steps(job, [alone]))
        if kind == "rows":
            eligible = model.rows_of(contents, job.options.get("ignore", {}).get("token", []))
        else:
            eligible = model.samples_of(contents)
        dropped = (
            len(eligible) % job.options["global_batch_size"] if job.options["drop_last"] else 0
        )
        model.check_epoch(flat(expected), eligible, job.weights, dropped)
        if kind == "rows" and len(contents) == 1 and not job.options["shuffle"]:
            assert flat(expected) == eligible[: len(eligible) - dropped]
        stop, taken = self.rng.randrange(len(expected)), []
        for step in steps(job, several):
            if len(taken) == stop:
                self.saved.append((job, several[-1].state_dict(), expected[stop + 1 :]))
                self.rng.choice([self.daemon.restart, self.write, self.fill, lambda: None])()
            taken.append(step)
        assert taken == expected
        for loader in (alone, *several):
            loader.close()

    def resume(self):
        """Loaders of the newest data, on any mesh, go on as the saved one would have."""
        kept = [
            saved
            for saved in self.saved
            if all(part.version in self.stores[part.name].versions for part in saved[0].parts)
        ]
        for job, state, rest in self.rng.sample(kept, min(len(kept), 2)):
            parts = []
            for part in job.parts:
                store = self.stores[part.name]
                keys = part.keys and tuple(key for key in part.keys if key in store.content)
                parts.append(Part(part.name, store.newest, keys))
            loaders = self.loaders(replace(job, parts=tuple(parts)), self.rng.choice([1, 2, 4]))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", latentd.DataWarning)
                for loader in loaders:
                    loader.load_state_dict(state)
            assert list(steps(job, loaders)) == rest
            for loader in loaders:
                loader.close()


def change(writer, changes, before, batched):
    new = {key: sample for key, sample in changes.items() if sample}
    for key in changes.keys() - new.keys():
        writer.remove(key)
    given = [model.tensors(sample.written) for sample in new.values()]
    if batched and new:
        fields = {name: [tensors[name] for tensors in given] for name in given[0]}
        metas, masks = zip(*((sample.meta, sample.mask) for sample in new.values()), strict=True)
        writer.add_batch(fields, list(new), metas, mask=list(masks), replace=True)
        return
    for (key, sample), tensors in zip(new.items(), given, strict=True):
        (writer.replace if key in before else writer.add)(
            tensors, key, sample.meta, mask=sample.mask
        )


def items(job, batch):
    """A batch's real rows or samples, as the model names them. All its fields must agree."""
    count = batch.valid
    sources = batch.sources.tolist() if len(job.parts) > 1 else [0] * count
    if job.kind == "rows":
        places = [slice(count)]
    elif job.kind == "packs":
        bounds = batch.cu_seqlens["id"].tolist()
        assert bounds[-1] <= job.options["max_tokens"]
        places = [slice(bounds[n], bounds[n + 1]) for n in range(count)]
    else:
        lengths = batch.lengths["id"].tolist() if "pad" in job.options else [None] * count
        places = [(n, slice(lengths[n])) for n in range(count)]
    ids = [batch["id"][place].tolist() for place in places]
    for place, own in zip(places, ids, strict=True):
        assert all(same_bits(batch[name][place], x) for name, x in model.tensors(own).items())
    if job.kind == "rows":
        columns = [sources, batch.sample_ids.tolist(), batch.positions.tolist(), ids[0]]
    else:
        columns = [
            sources,
            batch.sample_keys,
            list(map(tuple, ids)),
            [m["note"] for m in batch.meta],
        ]
    return list(zip(*(column[:count] for column in columns), strict=True))


def steps(job, loaders):
    """The global batches of the rest of an epoch."""
    each = PACKS_PER_STEP // len(loaders) if job.kind == "packs" else 1
    shares = [[iter(loader)] * each for loader in loaders]
    for batches in zip(*flat(shares), strict=True):
        yield flat(items(job, batch) for batch in batches)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_history_agrees_with_the_model(daemon, cache, tmp_path, seed):
    history = History(daemon, cache, tmp_path, seed)
    actions = [("read", kind) for kind in ("rows", "rows", "samples", "packs")]
    actions += [(name,) for name in ("write", "write", "fill", "compact", "transfer", "resume")]
    for _ in range(2):
        for name, *arguments in history.rng.sample(actions, len(actions)):
            print(name, *arguments)
            getattr(history, name)(*arguments)
    daemon.restart()
    history.resume()
    for name, store in history.stores.items():
        assert cache.verify(name)["damaged"] == []
        for version, content in store.versions.items():
            history.check(cache.dataset(name, version), content)
