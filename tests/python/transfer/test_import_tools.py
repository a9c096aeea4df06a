"""Caches of draft-model and diffusion trainers, and that their imports train as they are.

FastVideo's own code writes its files. The writers of SpecForge and speculators need an inference
server, so their packages only check what is written here. The other three are not on PyPI.
"""

import gzip
import io
import json
import runpy
import sqlite3
import struct
from contextlib import closing

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file
from support import ROOT, same_bits

import latentd

QUIET = {"progress": False}
LENGTHS = [5, 1, 9, 4]
pytestmark = pytest.mark.filterwarnings("error::latentd.DataWarning")


def names_of(file):
    if not (path := ROOT / "build/formats" / file).exists():
        pytest.skip("`./dev test` installs the tools")
    return runpy.run_path(str(path))


def conversation(length):
    torch.manual_seed(length)
    return (
        torch.randint(99, (length,)),
        torch.arange(length) % 2,
        torch.randn(length, 4, 6).bfloat16(),
    )


def check_packs(dataset, expected):
    (pack,) = dataset.packs(32, by="input_ids", mask="loss_mask", shuffle=False)
    assert pack.sample_keys == list(expected)
    assert pack.keys() == next(iter(expected.values())).keys()
    for name in pack:
        theirs = torch.cat([sample[name] for sample in expected.values()])
        assert torch.equal(pack[name], theirs.to(pack[name].dtype))
    assert pack.global_mask_sum == pack["loss_mask"].sum()


def test_specforge(cache, tmp_path):
    normalize = names_of("specforge/algorithms/eagle3/data.py")["normalize_offline_sample"]
    expected = {}
    for key, length in zip([0, 2, 10, 2000], LENGTHS, strict=True):
        ids, mask, states = conversation(length)
        record = {"input_ids": ids, "loss_mask": mask, "hidden_state": states[None, :, 3]}
        record["aux_hidden_state"] = states[None, :, :3].flatten(2)
        (folder := tmp_path / f"in/rows_{key // 2000 * 2000}").mkdir(parents=True, exist_ok=True)
        with (gzip.open if key == 2 else open)(
            folder / f"data_{key}.ckpt{'.gz' * (key == 2)}", "wb"
        ) as file:
            torch.save(record, file)
        read = normalize(record, 99)
        expected[key] = record | {
            "aux_hidden_state": read["hidden_state"][0],
            "hidden_state": read["target"][0],
        }
    check_packs(cache.import_(tmp_path / "in", "a", **QUIET), expected)


def test_a_dataset_goes_on_in_the_format_that_it_began_in(cache, tmp_path):
    (tmp_path / "in").mkdir()
    for key in range(2):
        torch.save(
            {"input_ids": torch.ones(3), "hidden_state": torch.ones(1, 3, 2)},
            tmp_path / f"in/data_{key}.ckpt",
        )
        dataset = cache.import_(tmp_path / "in", "a", format=None if key else "files", **QUIET)
    assert dataset.keys() == ["data_0", "data_1"]
    with pytest.raises(latentd.InvalidError, match=r"is one of speculators, .*not 'eagle'"):
        cache.import_(tmp_path / "in", "b", format="eagle")


def test_speculators(cache, tmp_path):
    check = names_of("speculators/data_generation/offline.py")["check_hidden_states"]
    samples, expected = list(map(conversation, LENGTHS)), {}
    columns = {
        "input_ids": [s[0].tolist() for s in samples],
        "loss_mask": [s[1].tolist() for s in samples],
    }
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "in", num_shards=2)
    (folder := tmp_path / "in/hidden_states").mkdir()
    for key in (0, 1, 3):
        ids, mask, states = samples[key]
        check(content := {"hidden_states": states, "token_ids": ids}, columns["input_ids"][key])
        save_file(content, folder / f"hs_{key}.safetensors")
        expected[key] = {
            "input_ids": ids,
            "loss_mask": mask,
            "hidden_states": states[:, :3].flatten(1),
        }
        expected[key]["verifier_last_hidden_states"] = states[:, 3]
    for name, path in (("a", folder.parent), ("b", folder)):
        with pytest.warns(latentd.DataWarning, match="rows without hidden states, 1 in all"):
            check_packs(cache.import_(path, name, **QUIET), expected)
    save_file(content, folder / "hs_2.safetensors")
    with pytest.raises(
        latentd.InvalidError, match=r"hs_2\.safetensors.*not those of the dataset's row"
    ):
        cache.import_(folder, "b", **QUIET)


def test_deepspec(cache, tmp_path):
    (folder := tmp_path / "in").mkdir()
    shards, index, expected = [bytearray(), bytearray()], b"", {}
    for key, length in enumerate(LENGTHS):
        ids, mask, states = conversation(length)
        expected[key] = {
            "input_ids": ids.int(),
            "attention_mask": torch.ones(length).byte(),
            "loss_mask": mask.byte(),
        }
        expected[key] |= {
            "target_hidden_states": states[:, :3].flatten(1),
            "target_last_hidden_states": states[:, 3],
        }
        starts = []
        for tensor in expected[key].values():
            starts.append(len(shards[key // 2]))
            shards[key // 2] += tensor.clone().view(torch.uint8).numpy().tobytes()
        index += struct.pack("<QIIQQQQQ", key, key // 2, length, *starts)
        del expected[key]["attention_mask"]
    listed = [{"shard_id": n, "file_name": f"shard-{n:05}.bin"} for n in range(2)]
    manifest = {"version": 2, "num_samples": 4, "hidden_size": 6, "target_layer_ids": [1, 9, 17]}
    (folder / "manifest.json").write_text(json.dumps(manifest | {"shards": listed}))
    (folder / "samples.idx").write_bytes(index)
    (folder / "shard-00000.bin").write_bytes(shards[0])
    (folder / "shard-00001.bin").write_bytes(shards[1][:-1])
    with pytest.raises(latentd.InvalidError, match=r"00001\.bin.*truncated.*sample 3.*is kept"):
        cache.import_(folder, "a", **QUIET)
    (folder / "shard-00001.bin").write_bytes(shards[1])
    check_packs(dataset := cache.import_(folder, "a", **QUIET), expected)
    assert dataset.fingerprint["layers"] == [1, 9, 17]


def test_kohya(cache, tmp_path):
    (folder := tmp_path / "in").mkdir()
    rng, latents = np.random.default_rng(0), {}
    for item, sizes in {"cat_1": [(4, 6), (2, 4)], "dog": [(4, 6)]}.items():
        entries = {}
        for height, width in sizes:
            size = f"_{height}x{width}"
            entries[f"latents{size}"] = latents[item + size] = rng.random((16, height, width), "f4")
            entries |= {f"original_size{size}": [640, 480], f"crop_ltrb{size}": [0, 0, 48, 32]}
            if item == "dog":
                entries[f"latents_flipped{size}"] = latents[item + size][..., ::-1]
        np.savez(folder / f"{item}_0640x0480_flux.npz", **entries)
        np.savez(
            folder / f"{item}_flux_te.npz", t5_out=np.ones((3, 2), "f4"), apply_t5_attn_mask=False
        )
        (folder / f"{item}.txt").write_text(f"\ufeffa {item}\r\n")
        (folder / f"{item}.png").touch()
    dataset = cache.import_(folder, "a", **QUIET)
    assert dataset.meta("dog_4x6") == {"apply_t5_attn_mask": False, "caption": "a dog"}
    assert dataset["cat_1_2x4"]["latents_flipped"].shape == (0, 0, 0)
    batches = list(dataset.samples(2, fields=["latents", "t5_out", "crop_ltrb"], drop_last=False))
    assert sorted(len(batch["latents"]) for batch in batches) == [1, 2]
    for batch in batches:
        assert same_bits(batch["latents"], np.stack([latents[key] for key in batch.sample_keys]))
    (folder / "dog_flux_te.npz").unlink()
    with pytest.raises(latentd.InvalidError, match=r"dog_0640x0480_flux\.npz.*text"):
        cache.import_(folder, "a", **QUIET)


def write_shard(folder, items):
    folder.mkdir(parents=True)
    with (
        closing(sqlite3.connect(folder / "metadata.db")) as base,
        base,
        (folder / "shard_0.bin").open("wb") as shard,
    ):
        base.executescript(
            "CREATE TABLE items(shard, shard_index); CREATE TABLE shard_0(offset, size)"
        )
        for index, item in enumerate(items):
            torch.save(item, content := io.BytesIO())
            base.execute("INSERT INTO items VALUES (0, ?)", [index])
            base.execute(
                "INSERT INTO shard_0 VALUES (?, ?)", [shard.tell(), shard.write(content.getvalue())]
            )


def test_diffusion_pipe_gives_a_sample_for_each_clip_and_caption(cache, tmp_path):
    root, captions = (
        tmp_path / "cache #1/wan",
        {"cat.mp4": ["a cat", "a kitten"], "dog.mp4": ["a dog"]},
    )
    for frames in (1, 3):
        clips = [
            {
                "latents": torch.full((4, frames, 2, 2), len(texts)).half(),
                "mask": None,
                "caption": texts,
                "image_spec": [None, name],
            }
            for name, texts in reversed(captions.items())
        ]
        write_shard(root / f"cache_1.000_16_16_{frames}/latents", clips)
    embeddings = [
        {
            "text_embeddings": torch.ones(9, 2),
            "seq_lens": torch.tensor(len(text)),
            "image_spec": [None, name],
        }
        for name, texts in captions.items()
        for text in texts
    ]
    write_shard(root / "ar_frames_1.000_3/text_embeddings_1", embeddings)
    dataset = cache.import_(root, "a", **QUIET)
    batches = list(dataset.samples(3))
    assert sorted(batch["latents"].shape[2] for batch in batches) == [1, 3]
    for batch in batches:
        assert sorted(meta["caption"] for meta in batch.meta) == ["a cat", "a dog", "a kitten"]
        assert batch["seq_lens"].tolist() == [len(meta["caption"]) for meta in batch.meta]
        counts = [len(captions[meta["image_spec"][1]]) for meta in batch.meta]
        assert batch["latents"][:, 0, 0, 0, 0].tolist() == counts


def test_fastvideo(cache, tmp_path):
    schema = names_of("fastvideo/dataset/dataloader/schema.py")["pyarrow_schema_i2v"]
    tool, rng = names_of("fastvideo/dataset/dataloader/parquet_io.py"), np.random.default_rng(0)
    samples = [
        {"vae_latent": rng.random((4, 2, 2, 2), "f4"), "text_embedding": rng.random((n, 3), "f4")}
        for n in LENGTHS
    ]
    samples[1]["clip_feature"] = rng.random((2, 3), "f4")
    blank = {pa.binary(): b"", pa.string(): "", pa.int64(): 0, pa.float64(): 29.97}
    writer = tool["ParquetDatasetWriter"](str(tmp_path / "in"), 3)
    for key, sample in enumerate(samples):
        record = {field.name: blank.get(field.type, []) for field in schema} | {
            "caption": f"clip {key}"
        }
        for name, array in sample.items():
            record |= {
                f"{name}_bytes": array.tobytes(),
                f"{name}_shape": array.shape,
                f"{name}_dtype": "float32",
            }
        writer.append_table(tool["records_to_table"]([record], schema))
        if key % 2:
            writer.flush(write_remainder=True)
    dataset = cache.import_(tmp_path / "in", "a", **QUIET)
    assert "pil_image" not in dataset.fields
    assert [tuple(dataset[key]["clip_feature"].shape) for key in range(2)] == [(0, 0), (2, 3)]
    (batch,) = dataset.samples(
        4, fields=["vae_latent", "text_embedding", "fps"], pad=["text_embedding"]
    )
    for index, key in enumerate(batch.sample_keys):
        assert batch.meta[index]["caption"] == f"clip {key}"
        assert same_bits(batch["vae_latent"][index], samples[key]["vae_latent"])
        assert same_bits(
            batch["text_embedding"][index, : LENGTHS[key]], samples[key]["text_embedding"]
        )


def test_parquet_columns_are_read_as_hugging_faces_and_bad_files_are_named(cache, tmp_path):
    (folder := tmp_path / "in").mkdir()
    table = pa.table({"x": [[[1.5, 2]], [[3, 4], [5, 6]]], "text": ["a", "b"]})
    pq.write_table(table, folder / "train-00000-of-00002.parquet", row_group_size=1)
    (second := folder / "train-00001-of-00002.parquet").write_bytes(b"PAR1")
    with pytest.raises(latentd.InvalidError, match=r"00002\.parquet.*truncated.*is kept"):
        cache.import_(folder, "a", **QUIET)
    pq.write_table(table, second)
    dataset = cache.import_(folder, "a", **QUIET)
    assert (dataset[3]["x"].tolist(), dataset.meta(3)) == ([[3, 4], [5, 6]], {"text": "b"})
    pq.write_table(table, folder / "test-00000-of-00001.parquet")
    with pytest.raises(latentd.InvalidError, match=r"splits \['test', 'train'\]"):
        cache.import_(folder, "a", **QUIET)
    short = {"x_bytes": [b"1234"], "x_shape": [[2]], "x_dtype": ["float32"]}
    pq.write_table(pa.table(short), tmp_path / "short.parquet")
    with pytest.raises(
        latentd.InvalidError, match=r"row 0 of 'x' has 4 bytes, for float32 of \[2\]"
    ):
        cache.import_(tmp_path / "short.parquet", "b", **QUIET)


def test_subfolders_are_fields_unless_they_could_be_splits(daemon, cache, tmp_path):
    def write(root, **kinds):
        for name, array in kinds.items():
            (root / name).mkdir(parents=True)
            for key in range(3):
                np.save(root / name / f"{key:03}.npy", array + key)
        return root

    root = write(tmp_path / "in", latents=np.zeros((4, 2, 2)), text=np.ones((3, 2)))
    (root / "captions").mkdir()
    (root / "captions/001.txt").write_text("a cat\n")
    dataset = cache.import_(root, "a", **QUIET)
    assert (dataset.keys(), dataset.meta(1)) == ([0, 1, 2], {"captions": "a cat"})
    assert (dataset[2]["latents"].mean(), dataset[2]["text"].mean()) == (2, 3)
    (root / "text/002.npy").unlink()
    with pytest.raises(latentd.InvalidError, match="'text' has no file '002'"):
        cache.import_(root, "a", **QUIET)
    alike = write(tmp_path / "alike", six=np.zeros((3, 2)), seven=np.ones((3, 2)))
    with pytest.warns(latentd.DataWarning, match='same names.*`format` "subfolders"'):
        assert len(cache.import_(alike, "b", **QUIET)) == 6
    assert list(cache.import_(alike, "c", format="subfolders", **QUIET).fields) == ["seven", "six"]
