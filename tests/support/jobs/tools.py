"""Has the real tools write their caches and read them back. It runs in their own environment, and
does all in one process, because they take long to load.

Each cache is a folder, with what the tool's reader gave beside it in NAME.expected.
"""

import contextlib
import io
import json
import pickle
import runpy
import sys
import traceback
from pathlib import Path

import numpy as np
import torch

import latentd

OUT = Path(sys.argv[1])
EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
HOOKS = ["blocks.0.hook_resid_post", "blocks.1.hook_mlp_out"]
JOBS = []


def job(function):
    JOBS.append(function)
    return function


def expect(name, value):
    torch.save(value, OUT / f"{name}.expected")


def sequences(number, *shape):
    tokens = torch.randint(100, shape)
    padding = torch.arange(shape[-1]) >= torch.randint(3, shape[-1] + 1, (*shape[:-1], 1))
    return {
        HOOKS[0]: (torch.randn(*shape, 4) @ torch.eye(4, 16)).bfloat16(),
        HOOKS[1]: torch.randn(*shape, 8),
        "tokens": tokens,
        "attention_mask": (~padding).long(),
        "mask": ~padding & (tokens > 20),
        "meta": [
            {"dataset_name": "wiki é", "context_idx": 9 * number + i} for i in range(shape[0])
        ],
    }


@job
def llamascopium():
    import llamascopium as tool
    from llamascopium.activation.processors.activation import ActivationTransformer
    from llamascopium.activation.processors.cached_activation import CachedActivationLoader

    def flat(number):
        chunk = sequences(number, 1, 1500 + number)
        return {name: value[0] for name, value in chunk.items() if name != "meta"}

    for suffix in ("safetensors", "pt"):
        for kind, make, stacked in [
            ("sequences", lambda number: sequences(number, 5, 12), None),
            ("stacked", lambda number: sequences(number, 3, 12), 2),
            ("flat", flat, None),
        ]:
            folder = OUT / f"llamascopium-{kind}-{suffix}"
            config = tool.ActivationWriterConfig(
                hook_points=HOOKS, cache_dir=str(folder), format=suffix, n_samples_per_chunk=stacked
            )
            tool.ActivationWriter(config).process(map(make, range(12)))
            chunks = list(CachedActivationLoader({h: folder / h for h in HOOKS}).process())
            rows = list(ActivationTransformer().process(chunks))
            expect(folder.name, {"chunks": chunks, "rows": rows})


@job
def saelens():
    import datasets
    import tokenizers
    import transformers
    from sae_lens import ActivationsStore, CacheActivationsRunner, CacheActivationsRunnerConfig

    model = str(OUT / "model")
    config = transformers.GPT2Config(100, 16, n_embd=16, n_layer=1, n_head=2, initializer_range=0.3)
    transformers.GPT2LMHeadModel(config).save_pretrained(model)
    words = tokenizers.models.WordLevel({str(i): i for i in range(100)}, "0")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), bos_token="1", eos_token="1"
    ).save_pretrained(model)
    text = datasets.Dataset.from_dict({"tokens": torch.randint(2, 100, (64, 8)).tolist()})
    runner = CacheActivationsRunner(
        CacheActivationsRunnerConfig(
            dataset_path="text",
            model_name=model,
            model_class_name="AutoModelForCausalLM",
            model_batch_size=4,
            hook_name="transformer.h.0",
            d_in=16,
            training_tokens=48 * 8,
            context_size=8,
            new_cached_activations_path=str(OUT / "saelens"),
            buffer_size_gb=(16 * 8 * 16 * 4 + 1) / 1e9,
            device="cpu",
        ),
        override_dataset=text,
    )
    runner.run()
    store = ActivationsStore.from_cache_activations(runner.model, runner.cfg)
    batches = [store.get_raw_llm_batch() for _ in range(12)]
    expect("saelens", [torch.cat(parts) for parts in zip(*batches, strict=True)])


@job
def huggingface():
    import datasets as hf

    rng, count = np.random.default_rng(0), 23
    columns = {
        "cube": (hf.Array3D((2, 3, 4), "float16"), rng.normal(size=(count, 2, 3, 4)).astype("f2")),
        "ragged": (
            hf.Array2D((None, 3), "float32"),
            [rng.normal(size=(1 + i % 4, 3)).astype("f4") for i in range(count)],
        ),
        "ids": (hf.List(hf.Value("uint16")), [np.arange(i % 5, dtype="u2") for i in range(count)]),
        "flags": (hf.List(hf.Value("bool"), length=3), rng.random((count, 3)) < 0.5),
        "large": (hf.LargeList(hf.Value("int8")), rng.integers(9, size=(count, 2), dtype="i1")),
        "score": (hf.Value("float64"), rng.normal(size=count)),
        "label": (hf.ClassLabel(names=["a", "b"]), rng.integers(2, size=count)),
        "text": (hf.Value("string"), [f"row {i} é" for i in range(count)]),
    }
    data = hf.Dataset.from_dict(
        {name: list(values) for name, (_, values) in columns.items()},
        hf.Features({name: kind for name, (kind, _) in columns.items()}),
    )
    data.shuffle(seed=0).save_to_disk(OUT / "huggingface", num_shards=3)
    expect("huggingface", list(hf.load_from_disk(OUT / "huggingface")))


@job
def saev():
    from saev import activations, config

    for number in range(11):
        (OUT / "images").mkdir(exist_ok=True)
        (OUT / f"images/{number}.png").touch()
    settings = config.Activations(
        data=config.ImageFolderDataset(str(OUT / "images")),
        dump_to=str(OUT / "shards"),
        d_vit=8,
        vit_layers=[-2, 3],
        n_patches_per_img=4,
        n_patches_per_shard=43,
    )
    writer = activations.ShardWriter(settings)
    writer[0:11] = torch.randn(11, 2, 5, 8)
    writer.flush()
    folder = str(Path(writer.root).rename(OUT / "saev"))
    reader = activations.Dataset(config.DataLoad(folder, scale_mean=False, scale_norm=False))
    expect("saev", torch.from_numpy(np.stack([reader.get_img_patches(i) for i in range(11)])))


@job
def wan():
    import webdataset
    from megatron.energon.flavors import BaseWebdatasetFactory

    (folder := OUT / "wan").mkdir()
    with webdataset.ShardWriter(f"{folder}/shard-rank00-%06d.tar", maxcount=3, verbose=0) as sink:
        for number in range(8):
            sink.write(
                {
                    "__key__": f"{number:06}",
                    "pth": torch.randn(16, 1 + number % 3, 4, 6).half(),
                    "pickle": pickle.dumps(torch.randn(9, 7).half().T),
                    "json": {"caption": f"clip {number} é", "resize_settings": {"crop": True}},
                }
            )
    shards = sorted(path.name for path in folder.iterdir())
    BaseWebdatasetFactory.prepare_dataset(
        folder, shards, split_parts_ratio=[("train", 1), ("val", 0), ("test", 0)], workers=1
    )
    reader = webdataset.WebDataset([str(folder / name) for name in shards], shardshuffle=False)
    expect("wan", list(reader.decode()))


@job
def compressed():
    import webdataset

    (folder := OUT / "compressed").mkdir()
    with webdataset.TarWriter(str(folder / "all.tar.gz")) as sink:
        for number in range(4):
            array = np.random.default_rng(number).normal(size=(3, 5))
            sink.write(
                {
                    "__key__": f"a.b/{number}",
                    "latents.npy": array,
                    "small.npy.gz": array.astype("f4"),
                    "npz": {"mean": array[0]},
                    "pyd": {"ids": np.arange(number + 1), "source": "web"},
                    "cls": number,
                    "txt": f"caption {number}",
                }
            )
    reader = webdataset.WebDataset(str(folder / "all.tar.gz"), shardshuffle=False)
    expect("compressed", list(reader.decode()))


def example(name, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / name))["main"](["--steps=60", "--lr=1e-2", *arguments])
    (OUT / f"{name}.output").write_text(output.getvalue())


@job
def train_saelens():
    import sae_lens

    latentd.connect().import_(OUT / "saelens", "saelens", progress=False)
    flags = ["--field=transformer.h.0", "--batch-size=64", "--features=32", f"--output={OUT}/sae"]
    example("train_saelens.py", "--dataset=saelens", *flags)
    expect("sae", tuple(sae_lens.SAE.load_from_disk(OUT / "sae").W_dec.shape))


@job
def train_llamascopium():
    import llamascopium as tool

    folder = OUT / "llamascopium-sequences-safetensors"
    dataset = latentd.connect().import_(folder, "llamascopium", progress=False)
    flags = [f"--hook-point={HOOKS[0]}", "--batch-size=32"]
    example("train_llamascopium.py", "--dataset=llamascopium", *flags)

    config = tool.ActivationFactoryConfig(
        sources=[
            tool.ActivationFactoryActivationsSource(
                name="x", path=str(folder), num_workers=0, prefetch=None
            )
        ],
        target=tool.ActivationFactoryTarget.ACTIVATIONS_1D,
        hook_points=HOOKS,
        batch_size=32,
    )
    theirs = list(tool.ActivationFactory(config).process())
    stream = runpy.run_path(str(EXAMPLES / "train_llamascopium.py"))["activation_stream"]
    ours = stream(dataset.rows(32, shuffle=False, drop_last=False))
    expect("batches", [(batch, next(ours)) for batch in theirs])


torch.manual_seed(0)
failures = {}
for function in JOBS:
    try:
        function()
    except Exception:
        failures[function.__name__] = traceback.format_exc()
(OUT / "failures.json").write_text(json.dumps(failures))
