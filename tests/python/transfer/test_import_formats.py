"""What each format turns into, and the inconsistent files that it refuses."""

import io
import json
import pickle
import tarfile

import caches
import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
import torch
from caches import npy, saved, values, write_arrow, write_tar
from safetensors.torch import load_file, save_file
from support import DTYPES, random_bits, same_bits

import latentd


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


def read(dataset):
    return {key: dataset.read(key, "numpy") for key in dataset}


def refused(cache, path, pattern):
    with pytest.raises(latentd.InvalidError, match=pattern):
        cache.import_(path, "refused")


def test_arrays_in_any_order_and_of_any_value(cache, folder):
    array = values(0)
    array[0, :3] = np.nan, np.inf, -0.0
    forms = [array, np.asfortranarray(array), array.astype(">f4"), np.asfortranarray(array, ">f4")]
    for number, form in enumerate(forms):
        np.save(folder / f"a{number}.npy", form)
        np.savez(folder / f"b{number}.npz", tensor=form)
    torch.save(torch.from_numpy(np.asfortranarray(array)), folder / "c.pt")
    view = torch.from_numpy(np.stack([values(1), array]))[1].requires_grad_()
    torch.save(view, folder / "d.pth")
    torch.save(view, folder / "e.pt", _use_new_zipfile_serialization=False)
    samples = read(cache.import_(folder, "x"))
    assert len(samples) == 11
    assert all(same_bits(sample["tensor"], array) for sample in samples.values())


def test_what_is_not_a_tensor_is_meta(cache, folder):
    (folder / "cats").mkdir()
    content = {"vae": {"mean": torch.ones(2)}, "pair": [torch.zeros(()), "b"], "loss": float("nan")}
    torch.save(content | {"size": (4, 3)}, folder / "cats/v1.2.pt")
    dataset = cache.import_(folder, "x")
    assert dataset.fields.keys() == {"vae.mean", "pair.0"}
    assert dataset.meta("cats/v1.2") == {"pair.1": "b", "loss": "NaN", "size": [4, 3]}


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_every_dtype_in_every_container(cache, folder, protocol):
    rng = np.random.default_rng(protocol)
    arrays = {dtype.name: random_bits(rng, (3, 4), dtype) for dtype in DTYPES}
    tensors = {
        name: torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
        for name, array in arrays.items()
    }
    views = {name: tensor.T[1:] for name, tensor in tensors.items()}
    numpys = {name: arrays[name].T[1:] for name in arrays if hasattr(np, name)}
    numpys |= {
        "big": values(0).astype(">f4").T,
        "mixed": np.ones((2, 3, 4)).cumsum(2).swapaxes(0, 1),
    }
    save_file(tensors, folder / ".all")
    members = {
        "safetensors": (folder / ".all").read_bytes(),
        "pth": saved(torch.save, views),
        "old.pth": saved(torch.save, views, _use_new_zipfile_serialization=False),
        "pickle": pickle.dumps(views, protocol),
        "pyd": pickle.dumps(numpys | {"number": np.float32(0.5)}, protocol),
    }
    write_tar(folder / "a.tar", [(f"k.{suffix}", data) for suffix, data in members.items()])
    dataset = cache.import_(folder, "x")
    sample = dataset.read("k", "numpy")
    for name, array in arrays.items():
        assert same_bits(sample[f"safetensors.{name}"], array)
        for suffix in ("pth", "old.pth", "pickle"):
            assert same_bits(sample[f"{suffix}.{name}"], array.T[1:]), (suffix, name)
    for name, array in numpys.items():
        assert same_bits(sample[f"pyd.{name}"], array.astype(array.dtype.newbyteorder("=")))
    assert dataset.meta("k") == {"pyd.number": 0.5}


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("place", ["pickle", "inner", "pth", "old", "npy", "objects", "file"])
def test_no_pickle_runs_code(cache, folder, place):
    marker = folder / "marker"
    touch = Call(io.open, str(marker), "w")
    old = saved(torch.save, touch, _use_new_zipfile_serialization=False)
    objects = np.array([touch], object)
    suffix, data, trusting = {
        "pickle": ("pickle", pickle.dumps(touch), pickle.load),
        "inner": ("pickle", pickle.dumps(Call(torch.storage._load_from_bytes, old)), pickle.load),
        "objects": ("pickle", pickle.dumps(objects), pickle.load),
        "npy": ("npy", npy(objects), lambda file: np.load(file, allow_pickle=True)),
        "old": ("pth", old, lambda file: torch.load(file, weights_only=False)),
    }.get(place, ("pth", saved(torch.save, touch), lambda f: torch.load(f, weights_only=False)))
    if place == "file":
        (folder / "0.pt").write_bytes(data)
    else:
        write_tar(folder / "0.tar", [(f"k.{suffix}", data)])
    refused(cache, folder, r"0\.(pt|tar).*could run code")
    assert not marker.exists()
    trusting(io.BytesIO(data))
    assert marker.exists()


@pytest.mark.parametrize(("offset", "shape", "strides"), [(1, (4,), (1,)), (0, (5,), (2**62,))])
def test_a_pickled_tensor_stays_within_its_storage(cache, folder, offset, shape, strides):
    rebuild, (storage, _, _, _, *rest) = torch.ones(4).__reduce_ex__(2)
    data = pickle.dumps(Call(rebuild, storage, offset, shape, strides, *rest))
    write_tar(folder / "0.tar", [("k.pickle", data)])
    refused(cache, folder, "'k.pickle'.*beyond its storage")


def test_inconsistent_files(cache, folder):
    np.save(folder / "1.npy", values(1))
    for array, cause in [
        (values(2).astype(np.float16), "float16"),
        (values(2)[0], "axes|axis"),
        (values(2).astype(np.complex64), "complex64"),
    ]:
        np.save(folder / "2.npy", array)
        refused(cache, folder, rf"2\.npy.*({cause})")
    (folder / "2.npy").write_bytes(npy(values(2)) * 2)
    refused(cache, folder, r"2\.npy.*something follows")
    (folder / "2.npy").unlink()
    (folder / "2.npy").symlink_to("gone")
    with pytest.raises(latentd.StorageError, match=r"2\.npy.*No such file"):
        cache.import_(folder, "refused")
    np.savez(folder / "01.npz", tensor=values(1))
    refused(cache, folder, r"1\.np.*has the key 1 too")
    assert cache.dataset("refused").keys() == [1]


def test_paths_that_hold_no_cache(cache, folder):
    with pytest.raises(latentd.NotFoundError, match="no file or folder"):
        cache.import_(folder / "none", "x")
    refused(cache, "", "must be a path")
    refused(cache, folder, "no file that ends in")
    for name, write in [("hf", caches.huggingface), ("chunks", caches.llamascopium)]:
        (folder / name / "inner").mkdir(parents=True)
        write(folder / name / "inner")
        refused(cache, folder / name, f"lie deeper.*{name}/inner'")


def test_the_members_of_a_tar(cache, folder):
    def sample(key, number):
        caption = b'\xef\xbb\xbf{"caption": "a"}'
        return [(f"{key}.NPY", npy(values(number))), ("._x.npy", b"?"), (f"{key}.json", caption)]

    clutter = [("README", b"?"), ("__meta__/1.npy", b"?"), ("notes.txt", b"?"), ("1.jpg", b"?")]
    write_tar(folder / "part-2.tar", [*sample("./0", 0), *clutter, *sample("1", 1)])
    write_tar(folder / "part-10.tar.xz", sample("0", 2), "w:xz")
    np.save(folder / "mean.npy", values(9))
    with pytest.warns(latentd.DataWarning) as caught:
        dataset = cache.import_(folder, "x")
    told = " ".join(str(warning.message) for warning in caught)
    assert all(name in told for name in ("mean.npy", "'1.jpg'", "'notes'"))
    assert dataset.keys() == ["0", "1", "part-10/0"]
    for number, key in enumerate(dataset):
        assert same_bits(dataset.read(key, "numpy")["npy"], values(number))
        assert dataset.meta(key) == {"caption": "a"}


def test_inconsistent_tars(cache, folder):
    path, member = folder / "a.tar", ("0.npy", npy(values(0)))
    write_tar(path, [member, ("0.NPY", member[1])])
    refused(cache, path, "two members with the suffix 'npy'")
    write_tar(path, [member, ("0.json", b'{"a": ')])
    refused(cache, path, "member '0.json'.*not JSON")
    write_tar(path, [member, ("1.npy", member[1])])
    whole = path.read_bytes()
    path.write_bytes(whole * 2)
    refused(cache, path, "several tars joined")
    path.write_bytes(whole.replace(b"1.npy", b"2.npy"))
    refused(cache, path, "bad checksum")
    with tarfile.open(path, "w") as archive:
        link = tarfile.TarInfo("0.npy")
        link.type, link.linkname = tarfile.SYMTYPE, str(folder / "outside.npy")
        archive.addfile(link)
    refused(cache, path, "'0.npy' is a link")


def test_musubi_pairs_latents_with_text(cache, folder):
    caches.musubi(folder)
    dataset = cache.import_(folder, "x")
    assert dataset.fields.keys() == {"latents", "latents_image", "f_indices", "t5"}
    assert dataset.keys()[3] == "my_video.01_00013-013_0640x0480"
    for number, (key, sample) in enumerate(read(dataset).items()):
        video, optional = number // 2, number % 3 == 2
        assert same_bits(sample["t5"], np.full((1 + video, 5), video, ml_dtypes.bfloat16))
        assert sample["latents_image"].shape == ((2, 4, 2, 3) if optional else (0, 0, 0, 0))
        assert sample["f_indices"].tolist() == [0, 1, 2, 3] * optional
        assert dataset.meta(key)["caption1"] == f"my_video.{video:02}"
        assert dataset.meta(key)["frame_count"] == "13"
    assert sum(len(batch["latents"]) for batch in dataset.samples(1)) == 11
    (folder / "my_video.02_wan_te.safetensors").unlink()
    refused(cache, folder, r"my_video\.02_00000.*'my_video\.02_wan_te\.safetensors', is missing")
    (folder / "a_0064x0064_hv.safetensors").touch()
    refused(cache, folder, "latents for hv and wan")


def test_inconsistent_hook_points(cache, folder):
    path = caches.llamascopium(folder)[5]
    assert "x" in cache.import_(folder / "x", "one").fields
    chunk = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for changed, cause in [
        (chunk | {"tokens": chunk["tokens"] + 1}, "its 'tokens' and that of .*/a/"),
        (chunk | {"mask": ~chunk["mask"]}, "its 'mask' and"),
        (
            chunk | {"activation": chunk["activation"][:1]},
            r"'activation' has the shape \(1, 4, 6\)",
        ),
        ({name: tensor[:1] for name, tensor in chunk.items()}, r"tokens have the shape \(1, 4\)"),
        ({"tokens": chunk["tokens"]}, "no tensor 'activation'"),
    ]:
        save_file(changed, path)
        refused(cache, folder, f"x/{path.name}.*{cause}")
    save_file(chunk, path)
    (folder / "a" / path.name).with_suffix(".meta.json").write_text("[{}]")
    refused(cache, folder, r"5\.meta\.json.*meta for 1 sequences, and the chunk has 2")
    path.unlink()
    refused(cache, folder, f"a/{path.name}.*hook point 'x' has no such chunk")
    assert len(cache.dataset("refused")) == 10
    (folder / "a/chunk-3.pt").touch()
    refused(cache, folder, "has the same number")


def test_saev_with_labels_and_older_names(cache, folder):
    caches.saev(folder)
    dataset = cache.import_(folder, "x")
    assert dataset[1]["labels"].tolist() == [-1, 203, 204, 205]
    assert dataset[1]["patch"].tolist() == [-1, 0, 1, 2]
    text = (folder / "metadata.json").read_text()
    text = text.replace("content_tokens_per_example", "patches_per_ex")
    (folder / "metadata.json").write_text(text.replace("max_tokens", "patches"))
    assert cache.import_(folder, "y").digest == dataset.digest
    metadata = json.loads((folder / "metadata.json").read_text())
    for changed, cause in [
        ({"d_model": 3}, r"acts000000\.bin.*does not fit"),
        ({"d_model": "6"}, r"metadata\.json.*'d_model' must be an integer"),
        ({"layers": [None]}, "must list different integers"),
        ({"dtype": "float16"}, "must be 'float32'"),
        ({"n_examples": 23}, r"labels\.bin.*66 bytes, for 69"),
    ]:
        (folder / "metadata.json").write_text(json.dumps(metadata | changed))
        refused(cache, folder, cause)
    (folder / "labels.bin").unlink()
    refused(cache, folder, r"shards\.json.*lists 22 examples, and metadata\.json 23")
    (folder / "acts000004.bin").unlink()
    refused(cache, folder, r"acts000004\.bin.*is missing")


@pytest.mark.parametrize("seed", range(4))
def test_nested_arrow_lists_of_any_kind(cache, folder, seed, monkeypatch):
    monkeypatch.setattr("latentd._transfer.source.PIECE_SAMPLES", 3)
    rng, columns, arrays = np.random.default_rng(seed), {}, {}
    for name in "abcdef":
        kind, fixed = pa.int16(), []
        for _ in range(rng.integers(4)):
            fixed.insert(0, int(rng.integers(3)) * int(rng.random() < 0.5))
            variable = pa.list_ if rng.random() < 0.5 else pa.large_list
            kind = pa.list_(kind, fixed[0]) if fixed[0] else variable(kind)
        shapes = [[size or rng.integers(1, 4) for size in fixed] for _ in range(10)]
        arrays[name] = [rng.integers(999, size=shape, dtype=np.int16) for shape in shapes]
        columns[name] = pa.array([array.tolist() for array in arrays[name]], kind)
    arrays["g"] = rng.normal(size=(10, 2, 3))
    columns["g"] = pa.FixedShapeTensorArray.from_numpy_ndarray(arrays["g"])
    batch = pa.record_batch(columns)
    write_arrow(folder, [[batch[:7], batch[:0], batch[7:]]])
    samples = read(cache.import_(folder, "x"))
    for name, rows in arrays.items():
        assert all(same_bits(samples[key][name], row) for key, row in enumerate(rows))


def test_arrow_rows_that_are_missing_or_no_tensors(cache, folder):
    def write(rows):
        image = [{"bytes": b"\xff", "path": "a"}] * len(rows)
        write_arrow(folder, [[pa.record_batch({"x": pa.array(rows), "image": image})]])

    write([[[1, 2]], None, []])
    with pytest.warns(latentd.DataWarning, match="columns of bytes.*'image'"):
        samples = read(cache.import_(folder, "x"))
    assert [sample["x"].shape for sample in samples.values()] == [(1, 2), (0, 0), (0, 0)]
    for rows, cause in [
        ([[[1]], [[1, 2], [3]]], "different lengths"),
        ([[[1]], [[1, None]]], "missing value"),
        ([1, None], "missing value"),
    ]:
        write(rows)
        with pytest.warns(latentd.DataWarning):
            refused(cache, folder, rf"00000\.arrow.*row 1 of column 'x'.*{cause}")
