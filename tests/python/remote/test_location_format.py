"""Manifests, indexes and data objects."""

import json
import random
import shutil
import struct
from dataclasses import replace

import locations
import numpy as np
import pytest
import xxhash
from support import ROOT

import latentd
from latentd._remote import format, objects, publishing
from latentd._remote.storage import Storage


def made_up(keys, seed=0, rows=40):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, rows, len(keys))
    return {
        key: {
            "acts": rng.random((length, 300), np.float32),
            "label": np.asarray(rng.integers(9)),
            "none": np.zeros((0, 3), np.int8),
            "tokens": rng.integers(0, 99, length, np.int32),
        }
        for key, length in zip(keys, lengths, strict=True)
    }


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, sample in expected.items():
        for name, tensor in sample.items():
            np.testing.assert_array_equal(found[key][name], tensor, strict=True)


@pytest.fixture
def small_extents(monkeypatch):
    monkeypatch.setattr(objects, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(objects, "EXTENT_BYTES", 50_000)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layout", format.LAYOUTS)
def test_objects_have_the_documented_bytes(small_extents, layout, seed):
    samples = made_up([5, -1, *range(10, 20 + 3 * seed)], seed)
    packer = locations.packer(samples, layout)
    index, packed = packer.index, packer.objects()
    assert index.block_bytes == ((4800, 0, 0, 16) if layout == "rows" else (0, 0, 0, 0))
    assert (index.extents > 1) == (layout == "rows")
    assert sorted(packed) == sorted(index.data_names)
    assert len(packed) == 3
    for field, identifier, size in zip(index.fields, index.objects, index.block_bytes, strict=True):
        data = b"".join(samples[key][field.name].tobytes() for key in sorted(samples))
        if size:
            whole = len(data) // size
            order = sorted(range(whole), key=lambda block: block % index.extents)
            data = b"".join(data[i * size : (i + 1) * size] for i in order) + data[whole * size :]
        pages = [data[at : at + 32768] for at in range(0, len(data), 32768)]
        first = int.from_bytes(identifier[:8], "little")
        assert packed.get(f"data/{identifier.hex()}", b"") == b"".join(
            page + struct.pack("<Q", xxhash.xxh3_64_intdigest(page, (first + n) % 2**64))
            for n, page in enumerate(pages)
        )


@pytest.mark.parametrize("keys", [list(range(-3, 27)), [f"clip/é{n}" for n in range(29)] + [""]])
def test_later_parts_replace_and_remove(tmp_path, small_extents, keys):
    first, second = made_up(keys[:20]), made_up(keys[15:], 1)
    locations.publish(tmp_path, first)
    manifest = locations.publish(tmp_path, second, removed=keys[:2], finish=True)
    assert_same(locations.read(tmp_path), {key: (first | second)[key] for key in keys[2:]})
    parts = format.read_indexes(Storage(tmp_path), manifest)
    assert [part[:3] for part in parts] == [(0, True, False), (1, False, False), (2, True, True)]


def test_a_manifest_of_40000_parts_is_small(tmp_path, monkeypatch):
    index = locations.packer(made_up([1])).index
    monkeypatch.setattr(format.PartIndex, "stored_bytes", 1 << 30)
    manifest, lists = format.Manifest(bytes(16), "rows").with_version([index] * 40_191)
    assert len(manifest.to_bytes()) < 20_000
    storage = Storage(tmp_path)
    for name, content in lists.items():
        storage.put(name, content)
    parsed = format.Manifest.parse(manifest.to_bytes())
    for first in (0, 255, 256, 39_936, 40_190, 40_191):
        assert len(format.read_listed(storage, parsed, first)) == 40_191 - first


def test_the_newest_manifest_is_found_among_any_number(tmp_path):
    storage, first = Storage(tmp_path), format.Manifest(bytes(16), "rows")
    assert format.newest_manifest(storage) is None
    (tmp_path / "manifests").mkdir()
    for number in range(300):
        manifest = replace(first, number=number)
        (tmp_path / format.manifest_name(number)).write_bytes(manifest.to_bytes())
        if number < 7 or number % 32 < 2:
            assert format.newest_manifest(storage) == manifest
            assert format.newest_manifest(storage, first) == manifest


ODD = [None, True, -1, 0, 1, 7, 2**64, 1.5, "", "../../x", "\0", "\ud800", "ab" * 16, [], [[]], {}]


def mutated(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD)
    value = value.copy()
    place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[place]
    else:
        value[place] = mutated(value[place], rng)
    return value


def signed(header):
    body = json.dumps(header).encode()
    return body + b"\n" + format.content_id(body).hex().encode() + b"\n"


def test_hostile_manifests_parse_or_raise_our_errors(tmp_path):
    manifest = locations.publish(tmp_path, made_up([1, 2]), made_up([3]))
    header, rng, refused = json.loads(manifest.to_bytes().split(b"\n")[0]), random.Random(1), 0
    for _ in range(3000):
        try:
            parsed = format.Manifest.parse(signed(mutated(header, rng)))
        except (latentd.DamagedError, latentd.ProtocolError):
            refused += 1
            continue
        assert format.Manifest.parse(parsed.to_bytes()) == parsed
        assert {len(part.index_id) for part in parsed.tail} <= {16}
    assert 1500 < refused < 3000


@pytest.mark.parametrize("keys", [[1, 2, 3], ["a", "b", "é"]])
def test_hostile_indexes_parse_or_raise_our_errors(keys):
    index = replace(
        locations.packer(made_up(keys)).index,
        metas=format.Texts.of([b"1", b"", b"{}"]),
        stamps=bytes(48),
        kept_runs=np.array([0, 1, 0], np.uint64),
        kept=np.array([1, 2], np.uint64),
    )
    content, rng, refused = index.to_bytes(), random.Random(2), 0
    end = 16 + struct.unpack_from("<Q", content, 8)[0]
    for _ in range(3000):
        if rng.random() < 0.5:
            text = json.dumps(mutated(json.loads(content[16:end]), rng)).encode()
            changed = content[:8] + struct.pack("<Q", len(text)) + text + content[end:]
        else:
            at = rng.randrange(rng.choice([0, end]), len(content))
            changed = content[:at] + rng.randbytes(1) + content[at + rng.choice([0, 1, 1, 1, 9]) :]
        try:
            parsed = format.PartIndex.parse(changed)
        except (latentd.DamagedError, latentd.ProtocolError):
            refused += 1
            continue
        assert len(objects.samples_of(parsed)) == parsed.count
        assert {len(identifier) for identifier in parsed.objects} == {16}
        assert 0 <= parsed.sizes.min() <= parsed.sizes.sum() <= format.MAX_PART_BYTES
    assert 1500 < refused < 3000


@pytest.mark.parametrize("folder", ["manifests", "indexes", "data"])
def test_a_flipped_bit_names_its_object(tmp_path, folder):
    locations.publish(tmp_path, made_up(range(5)))
    path = max((tmp_path / folder).iterdir())
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(latentd.DamagedError, match=f"{path.name}.*checksum"):
        locations.read(tmp_path)


def test_what_a_newer_latentd_wrote_asks_for_an_upgrade(tmp_path):
    header = json.loads(locations.publish(tmp_path, made_up([1])).to_bytes().split(b"\n")[0])
    encoded = [header["fields"][0] | {"encoding": "int3"}]
    for change in ({"format": 2}, {"fields": encoded}):
        with pytest.raises(latentd.ProtocolError, match="upgrade"):
            format.Manifest.parse(signed(header | change))
    assert format.Manifest.parse(signed(header | {"comment": 1})).version == 1


def test_a_writer_that_loses_the_race_merges(tmp_path):
    storage, samples = Storage(tmp_path), made_up(range(10))
    stale = publishing.open_location(storage)
    ours = {key: samples[key] for key in range(3, 10)} | made_up([0], 5)
    with publishing.Uploader(storage) as uploader:
        pending = [publishing.Pending(uploader.start(locations.packer(ours)), 0)]
    locations.publish(tmp_path, {key: samples[key] for key in range(5)})
    with pytest.raises(latentd.ConflictError, match=r"keys \[0\]"):
        publishing.publish(storage, stale, pending)
    manifest = publishing.publish(storage, stale, pending)
    assert [part.index.count for part in format.read_indexes(storage, manifest)] == [5, 5]
    assert_same(locations.read(tmp_path), samples)


@pytest.mark.parametrize(
    "fixture", sorted(ROOT.glob("tests/fixtures/location-*")), ids=lambda path: path.name
)
def test_released_formats_open_and_take_more_samples(cache, tmp_path, fixture):
    folder = shutil.copytree(fixture, tmp_path / "fixture")
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        assert locations.described(cache, folder / name) == expected
        assert cache.verify(folder / name)["ok"]
        assert cache.gc(folder / name, grace=0)["removed_objects"] == 0
        copy = cache.copy(folder / name, name)
        assert copy.digest == expected["versions"][-1]["digest"]
        first, *_, last = copy.keys()
        for place in (name, folder / name):
            with cache.writer(place) as writer:
                writer.replace(copy.read(first, "numpy"), last)
        assert cache.dataset(folder / name).digest == cache.dataset(name).digest != copy.digest
