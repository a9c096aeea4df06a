"""Fills that leave keys out, in a store and at a location."""

import numpy as np
import pytest
import torch

import latentd


class Encoder:
    """A key that gives NaN spoils the others of its call."""

    def __init__(self, raises=(), nan=(), unwanted=(), error=None):
        self.raises, self.nan, self.unwanted, self.error = raises, nan, unwanted, error
        self.calls = []

    def __call__(self, keys):
        self.calls.append(keys)
        for key in set(keys).intersection(self.raises):
            raise self.error or OSError(f"clip {key} is\x1b[2J corrupt")
        spoilt = np.nan if set(keys).intersection(self.nan) else 0
        return [
            None
            if key in self.unwanted
            else {"x": np.random.default_rng(key).normal(size=(40, 4)).astype("f4") + spoilt}
            for key in keys
        ]


@pytest.fixture(params=["stored", "location"])
def name(request, tmp_path):
    return "clips" if request.param == "stored" else str(tmp_path / "clips")


@pytest.fixture
def fill(cache, name):
    defaults = {"on_error": "skip", "batch_size": 4, "progress": False}
    return lambda keys, encode, **options: cache.fill(name, keys, encode, **defaults | options)


@pytest.mark.parametrize("encoding", [None, "int8"])
def test_bad_keys_are_left_out_and_kept_with_their_message(
    daemon, cache, name, fill, encoding, capsys
):
    encode = Encoder(raises=[0, 5], nan=[18], unwanted=[3])
    dataset = fill(range(36), encode, progress=True, encoding=encoding)
    assert dataset.keys() == [key for key in range(36) if key not in (0, 3, 5, 18)]
    assert "3 failed" in capsys.readouterr().err
    daemon.restart()
    failed = cache.dataset(name).failed
    assert (sorted(failed), failed[5]) == ([0, 5, 18], "OSError: clip 5 is\x1b[2J corrupt")
    assert "NaN" in failed[18]
    shown = daemon.ctl("show", name).stdout
    assert ("OSError: clip 5 is" in shown, "\x1b" in shown) == (True, False)
    assert (cache.show(name)["failed_count"], cache.show(name)["left_out_count"]) == (3, 1)
    again = Encoder()
    assert (fill(range(36), again).digest, again.calls) == (dataset.digest, [])


def test_only_the_keys_of_a_call_that_failed_are_tried_alone(fill):
    encode = Encoder(raises=[5])
    fill(range(12), encode)
    assert encode.calls == [[0, 1, 2, 3], [4, 5, 6, 7], [4], [5], [6], [7], [8, 9, 10, 11]]


def test_keys_are_tried_again_for_a_new_stamp_or_when_asked(cache, name, fill):
    stamps = dict.fromkeys(range(8), "old")
    fill(range(8), Encoder(raises=[1, 2, 4], unwanted=[6, 7]), stamps=stamps)
    stamps |= {1: "new", 6: "new", 0: "new"}
    encode = Encoder(raises=[0])
    dataset = fill(range(8), encode, stamps=stamps, batch_size=1)
    assert (encode.calls, dataset.keys()) == ([[0], [1], [6]], [1, 3, 5, 6])
    assert sorted(dataset.failed) == [0, 2, 4]
    with pytest.raises(latentd.EncodeError, match="clip 0"):
        fill(range(8), encode, stamps=stamps, on_error="raise")
    encode = Encoder(raises=[4])
    dataset = fill(range(8), encode, stamps=stamps, retry_failed=True, batch_size=1)
    assert (encode.calls, list(dataset.failed)) == ([[0], [2], [4]], [4])
    assert fill(range(4), encode, stamps=stamps, prune=True).failed == {}
    cache.remove(name)
    assert fill(range(8), Encoder(), stamps=stamps).keys() == list(range(8))


@pytest.mark.parametrize("encoding", [None, "int8"])
@pytest.mark.parametrize("fault", ["raises", "nan"])
def test_a_broken_encoder_raises_after_twenty_keys_and_marks_none(fill, fault, encoding):
    broken = Encoder(**{fault: range(100)})
    with pytest.raises(latentd.EncodeError, match=r"the first 20 keys all failed.*Key 0"):
        fill(range(100), broken, batch_size=1, encoding=encoding)
    assert len(broken.calls) == 20
    with pytest.raises(latentd.EncodeError, match="its 3 keys all failed"):
        fill(range(3), broken, encoding=encoding)
    assert len(fill(range(50), Encoder(), encoding=encoding)) == 50
    with pytest.raises(latentd.EncodeError, match="retry_failed=True"):
        fill(range(100), broken)
    assert fill(range(60), Encoder()).failed == {}
    assert len(fill(range(100), broken, retry_failed=True).failed) == 40


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 2 GiB"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        MemoryError(),
    ],
)
def test_running_out_of_memory_is_not_bad_data(fill, error):
    with pytest.raises(latentd.EncodeError) as raised:
        fill(range(12), Encoder(raises=[9], error=error))
    assert raised.value.__cause__ is error
    encode = Encoder()
    assert (len(fill(range(12), encode)), encode.calls) == (12, [[8, 9, 10, 11]])


def test_none_leaves_a_key_out_without_skipping_errors(fill):
    assert fill(range(4), Encoder(unwanted=range(4)), on_error="raise").keys() == []
    assert fill(range(6), Encoder(unwanted=[4]), on_error="raise").keys() == [5]
    with pytest.raises(latentd.InvalidError, match='"raise" or "skip"'):
        fill(range(6), Encoder(), on_error="ignore")


def test_failures_outlast_compacting_and_a_long_message_is_cut(cache):
    error = ValueError("é\0\udc80" * 1000)
    cache.fill("a", ["a", "b"], lambda keys: [{"x": 1}], progress=False)
    encode = Encoder(raises=["c"], error=error)
    cache.fill("a", ["c"], encode, on_error="skip", progress=False)
    with cache.writer("a") as writer:
        writer.remove("a")
    cache.compact("a", drop_old_versions=True)
    message = cache.dataset("a").failed["c"]
    assert message.startswith("ValueError: é \\udc80é")
    assert 1000 < len(message.encode()) <= 1024
    assert cache.verify("a")["ok"]
