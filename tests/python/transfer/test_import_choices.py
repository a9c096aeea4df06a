"""Files as people save them, `fields` and `squeeze`, and what an import says that it left out."""

import argparse
import collections
import datetime
import io
import pickle
import random
import re
import warnings
import zipfile
from pathlib import Path

import caches
import numpy as np
import pyarrow as pa
import pytest
import torch
from caches import npy, saved, values, write_arrow, write_tar
from safetensors.torch import save, save_file
from support import same_bits

import latentd

X = torch.from_numpy(values(0))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


def imported(cache, path, name="x", **options):
    """The dataset, and all that its import warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dataset = cache.import_(path, name, progress=False, **options)
    return dataset, "\n".join(str(w.message) for w in caught if w.category is latentd.DataWarning)


def refused(cache, path, pattern, **options):
    with pytest.raises(latentd.InvalidError, match=pattern):
        imported(cache, path, "refused", **options)


def test_tensor_files_under_every_usual_suffix(cache, folder):
    ways = dict.fromkeys(["pt", "ckpt", "bin", "pth.tar", "pkl"], lambda v: saved(torch.save, v))
    ways |= dict.fromkeys(["pickle", "pth"], pickle.dumps) | dict.fromkeys(["sft", "latent"], save)
    for number, (suffix, way) in enumerate(ways.items()):
        (folder / f"{number}.{suffix}").write_bytes(way({"x": X + number}))
    dataset, told = imported(cache, folder)
    assert (dataset.keys(), told) == (list(range(len(ways))), "")
    assert all(dataset[key]["x"].equal(X + key) for key in dataset)


def test_a_model_or_raw_bytes_beside_the_samples_are_left_out(cache, folder):
    caches.files(folder, "npy")
    torch.save({"weight": X}, folder / "last.ckpt")
    (folder / "tokens.bin").write_bytes(bytes(range(256)))
    (folder / "0001.pkl").write_bytes(pickle.dumps({"fps": 24}))
    dataset, told = imported(cache, folder)
    assert len(dataset) == caches.PARTS
    assert "no sample, 3 in all: '0001.pkl', 'last.ckpt', 'tokens.bin'" in told
    refused(cache, folder / "tokens.bin", r"tokens\.bin.*not a pickle")


HARMLESS = {
    "fps": (np.float64(24), 24.0),
    "flag": (np.bool_(True), True),
    "word": (np.str_("é"), "é"),
    "nothing": (np.str_(""), ""),
    "day": (np.datetime64("2024-01-02"), "2024-01-02"),
    "captions": (np.array([["a", None]], object), [["a", None]]),
    "kinds": ([torch.bfloat16, np.dtype("f2"), int], ["torch.bfloat16", "float16", "int"]),
    "device": (torch.device("cuda", 1), "cuda:1"),
    "size": (torch.Size([4, 6]), [4, 6]),
    "path": (Path("/clips/a.mp4"), "/clips/a.mp4"),
    "when": (
        datetime.datetime(2024, 1, 2, tzinfo=datetime.timezone.utc),
        "2024-01-02 00:00:00+00:00",
    ),
    "tags": ({"b", "a", "c"}, ["a", "b", "c"]),
    "args": (argparse.Namespace(lr=0.5), {"lr": 0.5}),
    "groups": (collections.defaultdict(list, a=[1]), {"a": [1]}),
    "counts": (collections.Counter("aab"), {"a": 2, "b": 1}),
    "raw": ([b"", bytearray(b"ab")], ["", "ab"]),
    "frames": (range(0, 8, 2), "range(0, 8, 2)"),
}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_harmless_values_under_every_protocol(cache, folder, protocol):
    tagged = torch.nn.Parameter(X.clone()), X.clone()
    tagged[0].note = tagged[1].note = "an attribute"
    content = {name: value for name, (value, _) in HARMLESS.items()}
    content |= {"a": values(0), "b": tagged[0], "c": tagged[1], "d": (-X)._neg_view()}
    torch.save(content, folder / "0.pt", pickle_protocol=protocol)
    old = {"_use_new_zipfile_serialization": False}
    torch.save(content, folder / "1.pt", pickle_protocol=protocol, **old)
    (folder / "2.pkl").write_bytes(pickle.dumps(content, protocol))
    np.save(folder / "3.npy", content)
    with zipfile.ZipFile(folder / "0.pt") as plain, zipfile.ZipFile(folder / "4.pt", "w") as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name), zipfile.ZIP_DEFLATED)
    dataset, told = imported(cache, folder)
    assert (len(dataset), told) == (5, "")
    for key in dataset:
        assert dataset.meta(key) == {name: meta for name, (_, meta) in HARMLESS.items()}
        assert [dataset[key][name].equal(X) for name in "abcd"] == [True] * 4


def test_a_file_from_a_big_endian_machine(cache, folder):
    swapped = saved(torch.save, torch.from_numpy(values(0).byteswap()))
    with zipfile.ZipFile(io.BytesIO(swapped)) as ours, zipfile.ZipFile(folder / "0.pt", "w") as big:
        for name in ours.namelist():
            big.writestr(name, b"big" if name.endswith("byteorder") else ours.read(name))
    assert imported(cache, folder)[0][0]["tensor"].equal(X)


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return io.open, (self.path, "w")


@pytest.mark.parametrize("protocol", [2, 4])
def test_odd_entries_stop_an_import_only_if_they_are_wanted(cache, folder, tmp_path, protocol):
    marker = tmp_path / "marker"
    odd = {
        "code": (Touch(marker), "could run code"),
        "layer": (torch.nn.Identity(), "Identity"),
        "waves": (X.to(torch.complex64), "complex64"),
        "sparse": (X.to_sparse(), "not dense"),
    }
    content = {"x": X} | {name: value for name, (value, _) in odd.items()}
    torch.save(content, folder / "0.pt", pickle_protocol=protocol)
    refused(cache, folder, "could run code.*name them in `fields`")
    for name, (_, cause) in odd.items():
        refused(cache, folder, f"'{name}'.*{cause}", fields=["x", name])
    dataset, told = imported(cache, folder, fields=["x"])
    assert dataset[0]["x"].equal(X)
    assert "4 in all: 'code', 'layer', 'waves', 'sparse'" in told
    # This one calls, drops the result, and goes on as an honest pickle.
    call = pickle.dumps(Touch(marker), 2)[:-1] + pickle.POP
    (folder / "0.pt").write_bytes(call + pickle.dumps({"x": values(0)}, 2))
    refused(cache, folder, "could run code", fields=["x"])
    assert not marker.exists()


def test_an_odd_tensor_in_safetensors(cache, folder):
    tensors = {"a": X, "waves": X.to(torch.complex64), "z": X.double()}
    save_file(tensors, folder / "0.safetensors")
    refused(cache, folder, "'waves' is C64")
    sample = imported(cache, folder, fields=["a", "z"])[0][0]
    assert (sample["a"].equal(X), sample["z"].equal(X.double())) == (True, True)


def test_captions_and_json_beside_their_arrays(cache, folder):
    for number in range(4):
        np.save(folder / f"{number:03}.npy", values(number))
    (folder / "000.txt").write_text("un café\nnoir \n\n", "utf-8-sig", newline="\r\n")
    (folder / "000.json").write_text('{"fps": 24}')
    (folder / "1.TXT").write_text("a dog")
    (folder / "001.short.txt").write_text("dog")
    (folder / "002.npy.caption").write_text("a bird")
    (folder / "009.txt").write_text("of no array")
    (folder / "captions.csv").write_text("3,a fish")
    dataset, told = imported(cache, folder)
    assert [dataset.meta(key) for key in dataset] == [
        {"txt": "un café\nnoir", "fps": 24},
        {"txt": "a dog", "short.txt": "dog"},
        {"caption": "a bird"},
        None,
    ]
    assert told == "left out files that belong to no sample, 2 in all: '009.txt', 'captions.csv'"
    (folder / "1.TXT").write_text("a fox")
    (folder / "002.npy.caption").unlink()
    (folder / "003.txt").write_text("a fish")
    assert imported(cache, folder)[0].digest == imported(cache, folder, "y")[0].digest
    assert cache.dataset("x").meta(3) == {"txt": "a fish"}
    (folder / "003.txt").write_text("café", "cp1252")
    refused(cache, folder, r"003\.txt.*save it as UTF-8")


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_a_tars_members_does_not_matter(cache, folder, seed, mode):
    members = []
    for number in range(20):
        members += [(f"{number}.{name}.npy", npy(values(number) + ord(name))) for name in "ab"]
        members += [(f"{number}.txt", b"caption %d" % number)] * (number % 3 > 0)
    write_tar(folder / "sorted.tar", members)
    random.Random(seed).shuffle(members)
    write_tar(folder / "shuffled.tar", members, mode)
    dataset, told = imported(cache, folder / "shuffled.tar")
    assert (len(dataset), dataset.meta("7"), told) == (20, {"txt": "caption 7"}, "")
    assert dataset.digest == imported(cache, folder / "sorted.tar", "y")[0].digest


@pytest.mark.parametrize(
    ("tars", "suffixes"),
    [
        ([["clip.0001", "clip.0002", "clip.0003"]], ["npy"]),
        ([["my.cat", "my.dog"]], ["npy"]),
        ([["a.0", "a.1", "b.0", "b.1"]], ["npy"]),
        ([["cat", "v1.5/dog.mp4", "Mr. Fox"]], ["npy", "pyd"]),
        ([["a", "b"], ["c.1", "c.2"]], ["npy"]),
        ([["my.cat", "dog", "a.b.c"]], ["latents.npy", "text.npy"]),
    ],
)
def test_keys_with_dots_stay_whole(cache, folder, tars, suffixes):
    keys = [key for tar in tars for key in tar]
    for number, tar in enumerate(tars):
        members = [(f"{key}.txt", key.encode()) for key in tar]
        for suffix in suffixes:
            dump = pickle.dumps if suffix == "pyd" else npy
            members += [(f"{key}.{suffix}", dump(values(keys.index(key)))) for key in tar]
        write_tar(folder / f"{number}.tar", members)
    dataset, told = imported(cache, folder)
    assert (dataset.keys(), sorted(dataset.fields)) == (sorted(keys), suffixes)
    assert "keys have dots" in told
    for number, key in enumerate(keys):
        assert dataset.meta(key) == {"txt": key}
        assert same_bits(dataset.read(key, "numpy")[suffixes[0]], values(number))


def test_fields_with_dots_stay_fields(cache, folder):
    def write(*names):
        write_tar(folder / "a.tar", [(name, npy(values(0))) for name in names])

    write("0.vae.npy", "0.t5.npy")
    assert imported(cache, folder, "one")[0].keys() == ["0"]
    write("0.6.npy", "0.12.npy", "1.6.npy", "1.12.npy")
    assert imported(cache, folder, "layers")[0].fields.keys() == {"6.npy", "12.npy"}
    write("clip.1.npy", "clip.2.npy")
    assert imported(cache, folder, "clips")[0].keys() == ["clip.1", "clip.2"]
    write("0.vae.npy", "0.text.npy", "1.vae.npy", "2.vae.npy", "2.text.npy")
    refused(cache, folder, "sample '1'.*text.npy")
    write("0.npy", "1.npy", "1.mask.npy", "2.npy")
    assert imported(cache, folder, "optional", fields=["npy"])[0].keys() == ["0", "1", "2"]


def test_a_safetensors_member_keeps_its_metadata(cache, folder):
    write_tar(folder / "a.tar", [("0.safetensors", save({"x": X}, {"caption": "a cat"}))])
    (folder / "a.tar.idx").touch()
    dataset, told = imported(cache, folder)
    assert (dataset.meta("0"), told) == ({"safetensors.__metadata__": {"caption": "a cat"}}, "")


def test_structs_of_tensors_become_fields(cache, folder):
    rows = [
        {
            "vae": {"mean": [[n, 1.0]] * n, "deep": {"ids": [n]}, "name": "wan", "raw": b"\xff"},
            "boxes": [{"corner": [n, k], "label": f"box {k}"} for k in range(n)],
            "size": {"width": n},
        }
        for n in range(1, 5)
    ]
    batch = pa.RecordBatch.from_pylist(rows)
    write_arrow(folder, [[batch[:1], batch[1:]]])
    dataset, told = imported(cache, folder)
    assert told == "left out columns of bytes, 1 in all: 'vae.raw'"
    for key, row in enumerate(rows):
        assert {name: tensor.tolist() for name, tensor in dataset[key].items()} == {
            "vae.mean": row["vae"]["mean"],
            "vae.deep.ids": [key + 1],
            "boxes.corner": [box["corner"] for box in row["boxes"]],
        }
        labels = [box["label"] for box in row["boxes"]]
        assert dataset.meta(key) == {"vae.name": "wan", "boxes.label": labels, "size": row["size"]}
    renamed = imported(cache, folder, "y", fields={"vae": "v"})[0]
    assert renamed.fields.keys() == {"v.mean", "v.deep.ids"}


def test_one_odd_column_does_not_block_the_rest(cache, folder):
    columns = {
        "x": [[1], [2]],
        "ragged": [[[1], [2, 3]], []],
        "score": [1, None],
        "text": ["a", "b"],
    }
    write_arrow(folder, [[pa.record_batch(columns)]])
    refused(cache, folder, "column 'ragged'.*name them in `fields`")
    dataset, told = imported(cache, folder, fields={"x": "ids"})
    assert (dataset[1]["ids"].tolist(), dataset.meta(1)) == ([2], {"text": "b"})
    assert "2 in all: 'ragged', 'score'" in told
    for fields, cause in [
        (["y"], r"names 'y', but its tensors are \['x', 'ragged', 'score'\]"),
        ({"x": "a", "score": "a"}, "two tensors the name 'a'"),
        ([], "is empty"),
        ({"x": None}, "must hold names"),
    ]:
        refused(cache, folder, cause, fields=fields)


@pytest.mark.parametrize("kind", [*caches.FORMATS, "export"])
def test_every_format_renames_and_resumes(cache, folder, tmp_path, kind):
    write, field = caches.FORMATS.get(kind, caches.FORMATS["llamascopium"])
    bad = write(folder)[7]
    whole = imported(cache, folder, "whole")[0]
    if kind == "export":
        cache.export("whole", folder := tmp_path / "export", progress=False)
        [bad] = folder.glob("*.safetensors")
    options = {"fields": {field: "new"}, "squeeze": True}
    content = bad.read_bytes()
    bad.write_bytes(content[:3])
    with pytest.raises(latentd.InvalidError, match="truncated"):
        imported(cache, folder, **options)
    bad.write_bytes(content)
    dataset = imported(cache, folder, **options)[0]
    assert (dataset.keys(), list(dataset.fields)) == (whole.keys(), ["new"])
    for key in dataset:
        assert dataset[key]["new"].equal(whole[key][field].squeeze(0))
        assert dataset.meta(key) == whole.meta(key)
    assert imported(cache, folder, **options)[0].version == dataset.version
    for other, named in [({"squeeze": False}, "squeeze"), ({"fields": [field]}, "fields")]:
        with pytest.raises(latentd.ConflictError, match=named):
            imported(cache, folder, **options | other)


def test_squeezing_all_fields_or_some(cache, folder):
    for rows in (1, 3):
        content = {"x": X[None, :rows], "ids": torch.arange(rows), "step": torch.tensor(7)}
        torch.save(content, folder / f"{rows}.pt")
    dataset = imported(cache, folder, squeeze=["x"])[0]
    assert [
        batch["x"].tolist() for batch in dataset.rows(4, fields=["x", "ids"], shuffle=False)
    ] == [X[[0, 0, 1, 2]].tolist()]
    every = imported(cache, folder, "y", fields=["x", "step"], squeeze=True)[0]
    assert (every[1]["x"].shape, every[1]["step"].shape) == ((1, 6), ())
    refused(cache, folder, r"3\.pt.*'ids', but its shape \(3,\)", squeeze=["ids"])
    cache.remove("refused")
    refused(cache, folder, "squeeze names 'y', but the fields are", squeeze="y")


def test_masked_rows_are_counted(cache, folder):
    chunk = {"activation": X[None], "tokens": torch.ones(1, 4), "model": "gpt2"}
    torch.save(chunk | {"mask": torch.tensor([[0, 1, 0, 0]])}, folder / "chunk-0.pt")
    told = imported(cache, folder)[1]
    assert re.search(r"rows whose mask is 0.*, 3 in all", told)
    assert "1 in all: 'model'" in told
    assert "mask" not in imported(cache, folder, "y", keep_masked=True)[1]


def test_the_command_names_its_flags(daemon, folder):
    chunk = {"activation": X[None], "tokens": torch.ones(1, 4), "mask": torch.eye(1, 4)}
    torch.save(chunk, folder / "chunk-0.pt")
    for number, (flag, words) in enumerate(
        [
            ("--squeeze", "(--keep-masked stores them)"),
            ("--fields=tokens", "entries that --fields does not name"),
            ("--fields=y", "--fields names 'y'"),
            ("--fields=,", "--fields must hold names"),
            ("--fields=tokens=a,mask=a", "--fields gives two tensors"),
            ("--squeeze-fields=y", "--squeeze-fields names 'y'"),
        ]
    ):
        assert words in daemon.ctl("import", folder, f"x{number}", flag).stderr


def test_the_command_chooses_and_reports(daemon, cache, folder):
    np.savez(folder / "0.npz", **{"-a": values(0)[None], "b": values(1)[None], "c": values(2)})
    (folder / "0.jpg").touch()
    report = daemon.report("import", folder, "x", "--fields", "-a=x,b", "--squeeze-fields=x")
    assert [tensor.shape for tensor in cache.dataset("x")[0].values()] == [(1, 4, 6), (4, 6)]
    left_out = [(entry["count"], entry["examples"]) for entry in report["left_out"]]
    assert left_out == [(1, ["0.jpg"]), (1, ["c"])]
    assert "'0.jpg'" in daemon.ctl("import", folder, "y", "--squeeze").stderr
    assert {tensor.shape for tensor in cache.dataset("y")[0].values()} == {(4, 6)}
