"""Followers on other nodes than the writers."""

import itertools
import threading

import pytest
from numbered_location import Location, checked_ids
from support import flat, numbered_sample, wait_until

import latentd
from latentd._remote import cursors

# Samples have 16 rows of 256 bytes, so a window is 4 steps and 4 samples.
FOLLOW = {"follow": True, "window": 64 * 256, "framework": "numpy"}


def take(loader, steps):
    return checked_ids(itertools.islice(loader, steps))


def publish(place, versions, finish=False):
    """Version v has the samples of window v - 1."""
    for version in versions:
        place.publish(
            range(4 * version - 4, 4 * version), finish=finish and version == versions[-1]
        )


@pytest.fixture
def limited(tmp_path):
    place = Location(tmp_path / "place", size_limit=1 << 20)
    publish(place, [1, 2, 3, 4])
    return place


@pytest.fixture
def other(start_daemon):
    with start_daemon(name="other").connect() as cache:
        yield cache


def needs(place, version):
    wait_until(lambda: cursors.oldest_needed(place.storage) == version)


def test_followers_get_new_versions_and_the_same_batches_on_any_node(cache, other, tmp_path):
    place = Location(tmp_path / "place")
    publish(place, [1])
    loader = place.open(cache, wait=5).rows(16, **FOLLOW)
    early = take(loader, 4)
    publish(place, [2, 3])
    early += take(loader, 2)
    state = loader.state_dict()
    publish(place, [4], finish=True)
    late = checked_ids(loader)
    assert sorted(flat(early + late)) == list(range(256))
    assert checked_ids(place.open(other).rows(16, **FOLLOW)) == early + late
    resumed = place.open(other).rows(16, **FOLLOW)
    resumed.load_state_dict(state)
    assert checked_ids(resumed) == late


def test_a_cursor_holds_its_window_and_its_kept_steps(cache, limited):
    assert cursors.oldest_needed(limited.storage) == 0
    loader = limited.open(cache).rows(16, cursor="job", keep=2, **FOLLOW)
    needs(limited, 1)
    take(loader, 9)
    needs(limited, 2)
    take(loader, 1)
    needs(limited, 3)
    loader.seek(0)
    assert cursors.oldest_needed(limited.storage) == 1
    loader.close()
    assert [cursor["name"] for cursor in cache.show(limited.url)["cursors"]] == ["job"]
    cache.release_cursor(limited.url, "job")
    assert cursors.oldest_needed(limited.storage) == cursors.NOTHING
    with limited.open(cache).rows(16, **FOLLOW):
        needs(limited, 1)
    assert cursors.oldest_needed(limited.storage) == cursors.NOTHING


def test_a_cursor_waits_for_all_its_ranks(cache, limited):
    def rank(number):
        mesh = latentd.Mesh(data=(number, 2))
        return limited.open(cache).rows(8, cursor="job", mesh=mesh, **FOLLOW)

    first = rank(0)
    first.seek(8)
    assert cursors.oldest_needed(limited.storage) == 0
    second = rank(1)
    second.seek(4)
    assert cursors.oldest_needed(limited.storage) == 2
    second.release_cursor()
    assert cursors.oldest_needed(limited.storage) == 3


def test_an_idle_cursor_expires_and_a_starved_one_does_not(cache, limited):
    dataset = limited.open(cache)
    starved = dataset.rows(16, cursor="starved", expiry=1.5, **FOLLOW)
    starved.seek(16)
    with dataset.rows(16, cursor="idle", expiry=1.5, **FOLLOW):
        needs(limited, 5)


def test_after_a_drop_new_followers_start_later_and_states_resume(cache, other, limited):
    loader = limited.open(cache).rows(16, **FOLLOW)
    first = loader.state_dict()
    take(loader, 9)
    state, rest = loader.state_dict(), take(loader, 7)
    limited.drop(2)
    dataset = limited.open(other)
    assert sorted(flat(take(dataset.rows(16, **FOLLOW), 8))) == list(range(128, 256))
    resumed = dataset.rows(16, cursor="job", **FOLLOW)
    resumed.load_state_dict(state)
    assert take(resumed, 7) == rest
    resumed.load_state_dict(first)
    with pytest.raises(latentd.NotFoundError, match="deleted under the size limit"):
        take(resumed, 1)
    assert dataset.stats("x", framework="numpy").count == 128
    assert other.show(limited.url)["dropped_samples"] == 8
    publish(limited, [5], finish=True)
    assert sorted(flat(checked_ids(dataset.rows(16, framework="numpy")))) == list(range(128, 320))


def test_a_writer_and_a_job_that_changes_nodes_keep_within_a_limit(
    start_daemon, cache, other, tmp_path
):
    place, settings = tmp_path / "place", FOLLOW | {"window": 5 << 20, "cursor": "job", "keep": 3}

    def produce():
        with cache.writer(place, size_limit=32 << 20) as writer:
            for key in range(96):
                writer.add(numbered_sample(key, 250, 1024))
            writer.finish()

    producer = threading.Thread(target=produce, daemon=True)
    producer.start()
    with other.dataset(place, wait=60).rows(300, **settings) as loader:
        first = take(loader, 39)
        state = loader.state_dict()
        repeated = take(loader, 3)
    wait_until(lambda: other.show(place)["dropped_samples"])
    with start_daemon(name="empty").connect() as empty:
        loader = empty.dataset(place).rows(300, **settings)
        loader.load_state_dict(state)
        rest = checked_ids(loader)
    producer.join()
    assert rest[:3] == repeated
    assert sorted(flat(first + rest)) == list(range(96 * 250))
    assert sum(path.stat().st_size for path in place.glob("data/*")) <= 32 << 20


def test_what_a_size_limit_cannot_keep_is_refused(cache, limited):
    dataset = limited.open(cache)
    with pytest.raises(latentd.InvalidError, match=r"follow=True.*finish"):
        dataset.rows(16)
    with pytest.raises(latentd.InvalidError, match="`ignore` could not resume"):
        dataset.rows(16, ignore={"id": 0}, **FOLLOW)
    with pytest.raises(latentd.InvalidError, match=r"window=\d+ would fit") as caught:
        dataset.rows(16, cursor="job", **FOLLOW | {"window": 1 << 20})
    assert limited.storage.list("cursors") == []
    fits = int(str(caught.value).partition("window=")[2].split()[0])
    dataset.rows(16, **FOLLOW | {"window": fits}).close()


def test_a_damaged_cursor_holds_nothing(limited):
    cursors.note_follower(limited.storage)
    for number, content in enumerate([b"", b"[]", b'{"name": 1}', b"[" * 5000, bytes(1 << 17)]):
        limited.storage.put(f"cursors/{'0' * 32}-9-{number}", content)
    assert cursors.oldest_needed(limited.storage) == cursors.NOTHING
