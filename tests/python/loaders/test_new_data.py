"""Saved states that meet other data: another selection, or a dataset that has changed since."""

import itertools
import json
import pickle
import random

import pytest
from support import flat, ids, job_environment, numbered_sample, torchrun, write_numbered
from torch.utils.data import DataLoader

import latentd

pytestmark = pytest.mark.filterwarnings("error::latentd.DataWarning")

SIZES = {
    "rows": {"global_batch_size": 60},
    "samples": {"global_batch_size": 6},
    "packs": {"max_tokens": 20, "packs_per_step": 6},
}
KINDS = pytest.mark.parametrize("kind", SIZES)


def loader_of(source, kind="rows", **options):
    return getattr(source, kind)(**SIZES[kind], **options)


def fill(cache, keys, **options):
    def encode(keys):
        return [numbered_sample(key) for key in keys]

    return cache.fill("d", keys, encode, batch_size=100, progress=False, **options)


def epoch_of(source, epoch, kind="rows", **options):
    with loader_of(source, kind, **options) as loader:
        loader.set_epoch(epoch)
        return ids(loader)


@KINDS
@pytest.mark.parametrize(("mixed", "on_new_data"), [(False, "warn"), (True, "next_epoch")])
def test_a_state_of_another_selection_is_refused(cache, numbers, kind, mixed, on_new_data):
    def make(view):
        source = latentd.mix([(numbers, 1), (view, 1)]) if mixed else view
        return loader_of(source, kind, on_new_data=on_new_data)

    old = write_numbered(cache, "d", range(60))
    train, held_out = old.select(range(40)), old.select(range(40, 60))
    grown = write_numbered(cache, "d", range(60, 80))
    for saved, own in [
        (train, held_out),
        (train, old),
        (old, train),
        (train, old.select(range(50))),
        (train, grown.select(range(40, 80))),
        (old, grown.select(range(1, 80))),
    ]:
        loader = make(own)
        before = loader.state_dict()
        with pytest.raises(latentd.ConflictError, match="another selection of dataset 'd'"):
            loader.load_state_dict(make(saved).state_dict(step=1))
        assert loader.state_dict() == before
        assert len(ids(loader)) == len(loader)


def test_the_keys_option_must_be_the_states(cache):
    old = fill(cache, range(60))
    state = loader_of(old, keys=range(40)).state_dict(step=1)
    new = fill(cache, range(80))
    for dataset in (old, new):
        with pytest.raises(latentd.ConflictError, match="give the loader the `keys`"):
            loader_of(dataset, keys=range(40, 60)).load_state_dict(state)
    with pytest.warns(latentd.DataWarning, match="samples may have been replaced"):
        loader_of(new, keys=range(40)).load_state_dict(state)


@pytest.mark.parametrize("mixed", [False, True])
def test_a_fills_list_may_grow_and_shrink_but_not_become_another_split(cache, numbers, mixed):
    def make(keys, **options):
        view = fill(cache, keys, **options)
        return loader_of(latentd.mix([(numbers, 1), (view, 1)]) if mixed else view)

    state = make(range(60)).state_dict(step=1)
    for keys, counts in [(range(50), "0 new .* 10 that"), (range(3, 70), "10 new .* 3 that")]:
        with pytest.warns(latentd.DataWarning, match=counts):
            make(keys).load_state_dict(state)
    with pytest.warns(latentd.DataWarning, match="15 new .* 0 that"):
        make(range(65)).load_state_dict(make(range(50)).state_dict())
    with pytest.raises(latentd.ConflictError, match=r"60 samples, of which .* leaves out 59"):
        make(range(59, 70)).load_state_dict(state)
    with pytest.warns(latentd.DataWarning, match="10 new .* 59 that"):
        make(range(59, 70), prune=True).load_state_dict(state)


@KINDS
def test_older_data_stays_with_a_warning_unless_it_is_asked_for(cache, kind):
    old = fill(cache, range(60))
    state = loader_of(old, kind).state_dict(step=2)
    new = fill(cache, range(5, 80), prune=True)
    warned, quiet = loader_of(new, kind), loader_of(new, kind, on_new_data="keep")
    with pytest.warns(latentd.DataWarning, match=r"60 samples.* 75\. So 20 new.* 5 that") as caught:
        warned.load_state_dict(state)
    assert caught[0].filename == __file__
    quiet.load_state_dict(state)
    for loader in (warned, quiet):
        assert ids(loader) == epoch_of(old, 0, kind)[2:]
        assert ids(loader) == epoch_of(old, 1, kind)
    warned.load_state_dict(loader_of(new, kind).state_dict())
    assert ids(warned) == epoch_of(new, 0, kind)
    with pytest.raises(latentd.InvalidError, match='on_new_data must be "warn" or'):
        loader_of(new, kind, on_new_data="next")


@KINDS
@pytest.mark.parametrize("shape", ["whole", "view", "mixture", "keys"])
def test_the_next_epoch_takes_the_new_data_and_every_step_resumes(cache, numbers, kind, shape):
    def source(dataset):
        if shape == "mixture":
            return latentd.mix([(dataset, 3), (numbers.select(range(90, 99)), 1)])
        return dataset.select(dataset.keys()[2:]) if shape == "view" else dataset

    def steps_from(state, ranks):
        """Each step until the end of epoch 2, with the state after it."""
        loaders = [
            loader_of(new, kind, on_new_data="next_epoch", mesh=latentd.Mesh((r, ranks)), **keys)
            for r in range(ranks)
        ]
        for loader in loaders:
            loader.load_state_dict(state)
        loaders[-1], taken = pickle.loads(pickle.dumps(loaders[-1])), []
        while loaders[0].epoch < 3:
            for batches in zip(*loaders, strict=True):
                known = loaders[0].dataset.keys()
                for batch in batches:
                    assert {known[i] for i in batch.sample_ids} == set(
                        (batch["id"] // 10).flatten().tolist()
                    )
                    assert shape != "mixture" or batch.sources.tolist() == [
                        known[i] >= 90 for i in batch.sample_ids
                    ]
                taken += flat(ids(batches))
                if getattr(batches[0], "ends_step", True):
                    (text,) = {json.dumps(loader.state_dict()) for loader in loaders}
                    yield sorted(taken), json.loads(text)
                    taken = []

    keys = {"keys": range(4, 30)} if shape == "keys" else {}
    old = source(fill(cache, range(30)))
    first = loader_of(old, kind, **keys)
    first.set_epoch(1)
    parts = first.accumulation_steps
    new = source(fill(cache, [*range(2), *range(3, 50)], prune=True))
    batches = epoch_of(old, 1, kind, **keys)[parts:] + epoch_of(new, 2, kind, **keys)
    expected = [sorted(flat(batches[i : i + parts])) for i in range(0, len(batches), parts)]

    steps, states = zip(*steps_from(first.state_dict(step=parts), 1), strict=True)
    assert list(steps) == expected
    last_saved, rng = len(first) // parts - 2, random.Random(0)
    for index in range(max(last_saved - 1, 0), last_saved + 2):
        resumed = steps_from(states[index], rng.choice([1, 2, 3]))
        assert [step for step, _ in resumed] == expected[index + 1 :]


@pytest.fixture
def resumed(cache):
    """A loader at step 2 of epoch 0 on 5 steps of old data, and then on 10 of new."""
    old, new = fill(cache, range(30)), fill(cache, range(60))
    loader = loader_of(new, on_new_data="next_epoch")
    loader.load_state_dict(loader_of(old).state_dict(step=2))
    return loader, old, new


def test_length_and_dataset_follow_the_epoch(daemon, resumed):
    loader, old, new = resumed
    loader.set_epoch(0)
    assert (loader.step, len(loader), len(loader.dataset)) == (2, 5, 30)
    daemon.restart()
    loader.set_epoch(3)
    assert (len(loader), len(loader.dataset), loader.stats()["eligible"]) == (10, 60, 600)
    assert ids(loader) == epoch_of(new, 3)
    loader.set_epoch(0)
    assert ids(itertools.islice(loader, len(loader))) == epoch_of(old, 0)
    assert ids(loader) == epoch_of(new, 1)


def test_a_state_from_after_an_epoch_takes_the_new_data_at_once(resumed):
    loader, old, new = resumed
    finished = loader_of(old)
    list(finished)
    loader.load_state_dict(finished.state_dict())
    assert (loader.epoch, len(loader), ids(loader)) == (1, 10, epoch_of(new, 1))


@pytest.mark.parametrize("daemon", ["64M"], indirect=True)
def test_the_switch_needs_room_for_just_one_window(cache):
    old = write_numbered(cache, "d", range(40), rows=256, width=1024)
    new = write_numbered(cache, "d", [40], rows=256, width=1024)
    with old.rows(64) as loader:
        state = loader.state_dict(step=158)
    with new.rows(64, on_new_data="next_epoch") as loader:
        with pytest.raises(latentd.BudgetError):
            old.rows(64)
        loader.load_state_dict(state)
        assert (len(ids(loader)), sorted(flat(ids(loader)))) == (2, list(range(41 * 256)))


def test_a_wrapper_may_have_read_ahead_into_the_new_data(resumed):
    loader, old, _ = resumed
    list(loader)
    next(iter(loader))
    assert loader.state_dict(step=4) == loader_of(old).state_dict(step=4)
    with pytest.raises(latentd.InvalidError, match="no step 6 in an epoch of 5"):
        loader.state_dict(step=6)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("announced", [False, True])
def test_workers_take_the_new_data_too(resumed, persistent, announced):
    loader, old, new = resumed
    wrapped = DataLoader(loader, batch_size=None, num_workers=1, persistent_workers=persistent)
    for epoch, dataset in enumerate([old, new, new]):
        if announced:
            loader.set_epoch(epoch)
        reference, seen = loader_of(dataset), []
        reference.set_epoch(epoch)
        for batch in wrapped:
            seen.append(batch["id"].tolist())
            assert loader.state_dict(step=1) == reference.state_dict(step=1)
            assert (len(loader), loader.dataset.digest) == (len(reference), dataset.digest)
        assert seen == ids(reference)[0 if epoch else 2 :]


PARTITIONED = """
import warnings, latentd, torch.distributed as dist
dist.init_process_group("gloo")
rank, cache = dist.get_rank(), latentd.connect()

def make(version, **options):
    dataset = cache.dataset(f"part-{rank}", min(version, 2 - rank))
    return dataset.rows(10, partitioned=True, framework="numpy", **options)

def rest(loader):
    return [batch["id"].tolist() for batch in loader]

for old, new, steps in [(1, 2, 8), (2, 1, 5)]:
    before, after, loader = make(old), make(new), make(new, on_new_data="next_epoch")
    before.seek(2)
    after.set_epoch(1)
    state = before.state_dict()
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    assert rest(loader) == rest(before)
    assert (len(loader), loader.dropped) == (steps, after.dropped)
    assert loader.state_dict() == after.state_dict()
    assert rest(loader) == rest(after)
    with warnings.catch_warnings(record=True) as caught:
        after.load_state_dict(state)
    assert [w.category for w in caught] == [latentd.DataWarning]
try:
    make(1, on_new_data=["keep", "next_epoch"][rank])
except latentd.ConflictError as error:
    print(error)
dist.destroy_process_group()
"""


def test_all_partitions_switch_when_one_has_changed(daemon, cache, tmp_path):
    write_numbered(cache, "part-0", range(5))
    write_numbered(cache, "part-0", range(5, 12))
    write_numbered(cache, "part-1", range(20, 28))
    (tmp_path / "job.py").write_text(PARTITIONED)
    result = torchrun(2, tmp_path / "job.py", env=job_environment(daemon))
    assert result.stdout.count("on_new_data is 'keep' on rank 0") == 2


@KINDS
def test_a_pass_that_repeats_batches_warns_once(numbers, kind):
    loader = loader_of(numbers, kind)
    seen = ids(itertools.islice(loader, 3))
    iter(loader)
    with pytest.warns(latentd.DataWarning, match="repeats the first 3 batches") as caught:
        assert [batch["id"].tolist() for batch in loader][:3] == seen
    assert [warning.filename for warning in caught] == [__file__]


def test_naming_the_epoch_does_not_hide_that_a_look_undid_a_resume(numbers):
    loader = loader_of(numbers)
    loader.load_state_dict(loader.state_dict(step=5))
    next(iter(loader))
    loader.set_epoch(0)
    with pytest.warns(latentd.DataWarning, match="repeats the first 6 batches"):
        next(iter(loader))


def test_moving_on_purpose_or_taking_no_batch_gives_no_warning(numbers):
    loader = loader_of(numbers)
    for move, step in [
        (lambda: iter(loader), 0),
        (lambda: loader.set_epoch(0), 0),
        (lambda: (iter(loader), loader.set_epoch(1)), 0),
        (lambda: loader.seek(0), 0),
        (lambda: loader.seek(loader.step), 1),
        (lambda: (loader.load_state_dict(loader.state_dict()), iter(loader), iter(loader)), 2),
        (lambda: loader.set_epoch(2), 0),
    ]:
        move()
        assert next(iter(loader)).step == step
