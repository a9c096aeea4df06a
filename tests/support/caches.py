"""Small caches in each format that can be imported. test_tools.py has those of the real tools."""

import io
import json
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import torch
from safetensors.torch import save_file

PARTS, EACH = 11, 2
"""Files in a cache, so that 10 must follow 9, and samples in a file that has several."""


def values(number, rows=4, width=6):
    return np.random.default_rng(number).normal(size=(rows, width)).astype(np.float32)


def stacked(part):
    return np.stack([values(EACH * part + place) for place in range(EACH)])


def saved(save, value, **options):
    save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def npy(array):
    return saved(lambda value, file: np.save(file, value), array)


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))


def write_arrow(folder, batches_by_file):
    names = [f"data-{number:05}.arrow" for number in range(len(batches_by_file))]
    for name, batches in zip(names, batches_by_file, strict=True):
        with pa.ipc.new_stream(str(folder / name), batches[0].schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
    (folder / "state.json").write_text(
        json.dumps({"_data_files": [{"filename": n} for n in names]})
    )
    return [folder / name for name in names]


# Each of these fills a folder, and gives its files of tensors in order. Sample k has values(k).


def llamascopium(folder, suffix="safetensors"):
    for hook in ("a", "x"):
        (folder / hook).mkdir()
        for part in range(PARTS):
            path = folder / hook / f"shard-0-chunk-{part:08}.{suffix}"
            chunk = {"activation": torch.from_numpy(stacked(part)), "mask": torch.ones(EACH, 4) > 0}
            chunk["tokens"] = torch.full((EACH, 4), part)
            meta = [{"text": f"é {part}", "place": place} for place in range(EACH)]
            if suffix == "pt":
                torch.save(chunk | {"meta": meta}, path)
            else:
                save_file(chunk, path)
                path.with_suffix(".meta.json").write_text(json.dumps(meta))
    return sorted(folder.glob(f"x/*.{suffix}"))


def huggingface(folder):
    kind = pa.list_(pa.list_(pa.float32()))
    rows = [
        pa.record_batch({"x": pa.array([values(k).tolist()], kind)}) for k in range(PARTS * EACH)
    ]
    return write_arrow(folder, [rows[EACH * part :][:EACH] for part in range(PARTS)])


def saev(folder):
    """Protocol 2.1, which is newer than the release on PyPI. Its writer leaves an empty shard."""
    metadata = {"family": "clip", "ckpt": "ViT-B", "layers": [7], "cls_token": True, "d_model": 6}
    metadata |= {"content_tokens_per_example": 3, "n_examples": PARTS * EACH, "dtype": "float32"}
    metadata |= {"max_tokens_per_shard": 4 * EACH + 3, "data": "gAQu", "protocol": "2.1"}
    paths = [folder / f"acts{part:06}.bin" for part in range(PARTS + 1)]
    for part, path in enumerate(paths):
        (stacked(part) * (part < PARTS)).tofile(path)
    shards = [{"name": path.name, "n_examples": EACH * (path != paths[-1])} for path in paths]
    (folder / "metadata.json").write_text(json.dumps(metadata))
    (folder / "shards.json").write_text(json.dumps(shards))
    np.arange(200, 200 + PARTS * EACH * 3).astype(np.uint8).tofile(folder / "labels.bin")
    return paths[:-1]


def webdataset(folder, suffix="tar"):
    for part in range(PARTS):
        members = []
        for number in range(EACH * part, EACH * (part + 1)):
            tensor = torch.from_numpy(values(number))
            members += [
                (f"{number:06}.json", json.dumps({"caption": f"é {number}"}).encode()),
                (f"{number:06}.pickle", pickle.dumps(tensor.bfloat16())),
                (f"{number:06}.pth", saved(torch.save, tensor)),
            ]
        write_tar(folder / f"shard-{part:06}.{suffix}", members, "w" + ":gz" * (suffix != "tar"))
    return sorted(folder.iterdir())


def musubi(folder):
    """Each video has two clips, and only some have an image's latents. It is not on PyPI."""
    shared = {"architecture": "wan", "format_version": "1.0.1"}
    for number in range(PARTS):
        stem = f"my_video.{number // 2:02}"
        latents = {"latents_4x2x3_float32": torch.from_numpy(values(number)).view(1, 4, 2, 3)}
        if number % 3 == 2:
            latents["latents_image_4x2x3_bfloat16"] = torch.ones(2, 4, 2, 3).bfloat16()
            latents["f_indices_int32"] = torch.arange(4).int()
        path = folder / f"{stem}_{number % 2 * 13:05}-013_0640x0480_wan.safetensors"
        save_file(latents, path, shared | {"width": "640", "height": "480", "frame_count": "13"})
        text = {"varlen_t5_bfloat16": torch.full((1 + number // 2, 5), number // 2).bfloat16()}
        save_file(text, folder / f"{stem}_wan_te.safetensors", shared | {"caption1": stem})
    return sorted(folder.glob("*_wan.safetensors"))


def files(folder, suffix):
    paths = [folder / f"{number:04}.{suffix}" for number in range(PARTS)]
    for number, path in enumerate(paths):
        array = values(number)
        match suffix:
            case "npy":
                np.save(path, array)
            case "npz":
                np.savez_compressed(path, x=array)
            case "pt":
                torch.save({"x": torch.from_numpy(array)}, path)
            case "safetensors":
                save_file({"x": torch.from_numpy(array)}, path)
    return paths


FORMATS = {
    "llamascopium": (llamascopium, "x"),
    "llamascopium-pt": (lambda folder: llamascopium(folder, "pt"), "x"),
    "huggingface": (huggingface, "x"),
    "saev": (saev, "layer_7"),
    "webdataset": (webdataset, "pth"),
    "webdataset-gz": (lambda folder: webdataset(folder, "tar.gz"), "pth"),
    "musubi": (musubi, "latents"),
    "npy": (lambda folder: files(folder, "npy"), "tensor"),
    "npz": (lambda folder: files(folder, "npz"), "x"),
    "pt": (lambda folder: files(folder, "pt"), "x"),
    "safetensors": (lambda folder: files(folder, "safetensors"), "x"),
}
"""Each with the field that holds the values."""
