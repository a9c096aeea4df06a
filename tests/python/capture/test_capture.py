"""Captured activations, against each real model's own `output_hidden_states`."""

import functools
import json
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import job_environment, run, torchrun

import latentd
from latentd._capture import batches, capturing

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT, DINO = "google-bert/bert-base-uncased", "facebook/dinov2-small"
TEXTS = ["The cat sat on the mat.", "Rain fell.", "A dog lay by the old door.", "Où est-il ?"]
QUIET = {"progress": False}


@functools.lru_cache(1)
def loaded(name):
    return transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A folder with a small GPT-2, for what does not depend on the weights."""
    folder = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_positions=64, n_embd=32, n_layer=3, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return folder


def corpus(count):
    return [" ".join(TEXTS[n % 4] for n in range(1 + key % 5)) + f" {key}" for key in range(count)]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5 * theirs.abs().max().item())


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", [GPT2, SMOL, BERT])
@torch.no_grad()
def test_layers_are_the_models_hidden_states_with_either_padding(cache, name, side):
    model, tokenizer = (
        loaded(name),
        transformers.AutoTokenizer.from_pretrained(name, padding_side=side),
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    count = model.config.num_hidden_layers
    options = {"layers": [0, 5, -1, "last"], **QUIET}
    texts = cache.capture(
        "texts", model, TEXTS, preprocessor=tokenizer, concatenate=False, **options
    )
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    given = cache.capture("given", model, [batch], **options)
    padded = model(**batch, output_hidden_states=True).hidden_states
    for key, text in enumerate(TEXTS):
        alone, real = tokenizer(text, return_tensors="pt"), batch.attention_mask[key].bool()
        plain = model(**alone, output_hidden_states=True).hidden_states
        for sample, states in (
            (texts[key], [each[0] for each in plain]),
            (given[key], [each[key, real] for each in padded]),
        ):
            assert torch.equal(sample["tokens"], alone.input_ids[0])
            assert_close(sample["layer_0"], states[1])
            assert_close(sample["layer_5"], states[6])
            assert_close(sample["last_hidden_state"], states[-1])
            norm = getattr(model, "ln_f", getattr(model, "norm", lambda rows: rows))
            assert_close(norm(sample[f"layer_{count - 1}"]), states[-1])


@torch.no_grad()
def test_images_go_through_a_vision_transformer(cache, tmp_path):
    (tmp_path / "images/cats").mkdir(parents=True)
    rng, names = np.random.default_rng(0), ["a.PNG", "cats/b.jpg"]
    for name, mode in zip(names, ["RGBA", "L"], strict=True):
        image = Image.fromarray(rng.integers(0, 256, (60, 80, 3), np.uint8)).convert(mode)
        image.save(tmp_path / "images" / name)
    (tmp_path / "images/broken.png").write_bytes(b"\x89PNG")
    arguments = "dino", DINO, tmp_path / "images"
    with pytest.raises(latentd.EncodeError, match=r"broken\.png"):
        cache.capture(*arguments, layers=[1], **QUIET)
    dataset = cache.capture(*arguments, layers=[1], on_error="skip", **QUIET)
    assert (dataset.keys(), list(dataset.failed)) == (names, ["broken.png"])
    assert dataset.fingerprint["model"] == DINO
    processor = transformers.AutoImageProcessor.from_pretrained(DINO)
    for name in names:
        inputs = processor(
            Image.open(tmp_path / "images" / name).convert("RGB"), return_tensors="pt"
        )
        states = loaded(DINO)(**inputs, output_hidden_states=True).hidden_states
        assert_close(dataset[name]["layer_1"], states[2][0])


def test_any_module_gives_inputs_and_outputs_and_stops_after_the_last_hook(cache):
    class Never(torch.nn.Module):
        def forward(self, rows):
            raise AssertionError

    linear, inputs = torch.nn.Linear(4, 6), [torch.randn(3, 5, 4), torch.randn(2, 7, 4)]
    model = torch.nn.Sequential(linear, torch.nn.Dropout(), torch.nn.ReLU(inplace=True), Never())
    hooks = {"x": "0:input", "before": "1", "after": "2"}
    dataset = cache.capture("mlp", model, iter(inputs), hooks=hooks, **QUIET)
    assert (dataset.keys(), model.training) == (list(range(5)), True)
    sample, expected = dataset[4], linear(inputs[1])[1].detach()
    assert torch.equal(sample["x"], inputs[1][1])
    assert torch.equal(sample["before"], expected)
    assert torch.equal(sample["after"], expected.relu())
    with torch.no_grad():
        linear.weight += 1
    with pytest.raises(latentd.ConflictError, match="revision"):
        cache.capture("mlp", model, inputs, hooks=hooks, **QUIET)


def test_it_resumes_extends_and_adds_a_layer_that_joins(cache, tiny, monkeypatch):
    monkeypatch.setattr(capturing, "FIRST_FILL_TOKENS", 100)
    monkeypatch.setattr(batches, "_SORTED_TOGETHER", 8)
    model, passes = transformers.AutoModelForCausalLM.from_pretrained(tiny), []

    def count(module, inputs):
        passes.append(inputs[0].numel())
        if len(passes) == stop:
            raise KeyboardInterrupt

    def capture(name, texts, **options):
        passes.clear()
        return cache.capture(name, model, texts, context=16, batch_tokens=64, **QUIET | options)

    model.transformer.wte.register_forward_pre_hook(count)
    texts, stop = corpus(300), 12
    with pytest.raises(KeyboardInterrupt):
        capture("a", texts, layers=[0], tokens=2048)
    stop = None
    assert capture("a", texts, layers=[0], tokens=2048).num_rows == 2048
    assert sum(passes) == 2048 - 10 * 64  # The first batch always runs, to show the sizes.
    longer = capture("a", texts, layers=[0], tokens=4096)
    assert sum(passes) == 2048 + 64
    assert longer.digest == capture("once", texts, layers=[0], tokens=4096).digest
    assert capture("a", texts, layers=[0], tokens=160).keys() == list(range(10))
    with pytest.raises(latentd.ConflictError, match=r"hooks.*new name, and `join`"):
        capture("a", texts, layers=[0, 1])
    added = capture("b", texts, hooks={"mlp": "h.1.mlp"}, tokens=4096, encoding="int8")
    assert (list(longer.join(added).fields), added.encoding) == (
        ["layer_0", "mlp", "tokens"],
        {"mlp": "int8"},
    )
    edited = capture("a", ["Edited", *texts[1:]], layers=[0], tokens=4096)
    assert edited[0]["tokens"][1] == 50256


def test_one_rank_and_three_give_the_same_samples(daemon, cache, tiny, tmp_path):
    (data := tmp_path / "corpus.txt").write_text("\n".join(corpus(200)))
    flags = ["--layers=0,last", "--documents", "--batch-tokens=0.2k", "--encoding=int6", "--json"]
    alone = cache.capture(
        "alone",
        tiny,
        data,
        layers=[0, "last"],
        concatenate=False,
        batch_tokens=200,
        encoding="int6",
        **QUIET,
    )
    shared = torchrun(
        3, "-m", "latentd.capture", tiny, data, "shared", *flags, env=job_environment(daemon)
    )
    assert json.loads(shared.stdout)["digest"] == alone.digest
    latentctl = [sys.executable, "-c", "from latentd._programs import latentctl; latentctl()"]
    remote = run(
        *latentctl, "capture", tiny, data, tmp_path / "remote", *flags, env=job_environment(daemon)
    )
    assert json.loads(remote.stdout)["digest"] == alone.digest


def test_the_size_comes_first_and_too_little_room_is_refused(cache, tiny, capsys, monkeypatch):
    monkeypatch.setattr(capturing, "FIRST_FILL_TOKENS", 100)
    dataset = cache.capture("a", tiny, corpus(1000), layers=[0], context=16, tokens=9600)
    assert "'a' needs about 1.32MB for 9.60k tokens." in capsys.readouterr().err
    assert cache.show("a")["bytes"] == dataset.num_rows * (32 * 4 + 8) == 1_305_600
    cache.set_quota("a", 64 << 20)
    with pytest.raises(
        latentd.StorageError, match=r"needs about .*B for .* room for 67.1MB.*tokens=4"
    ):
        cache.capture("a", tiny, corpus(1000) * 50, layers=[0], context=16)
    assert cache.dataset("a").version == dataset.version


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [3]}, "no layer 3; this model has the layers 0 to 2"),
        ({"hooks": {"x": "h.1.mpl"}}, r"nearest are \['h.1.mlp'.*h.0.attn"),
        ({"hooks": {"x": "h"}}, "never calls 'h'"),
        ({"hooks": {"x": "wpe"}, "data": corpus(50)}, r"gives \[1, 8, 32\].*cannot be cut"),
        ({"hooks": {"tokens": "h.0"}}, "rename that hook"),
        ({"layers": None}, "say what to capture"),
        ({"context": 65}, "from 1 to 64, not 65"),
        ({"context": 64}, "does not fill one context"),
        ({"data": ["", " "]}, "no document"),
        ({"data": ["text", [1, 2]]}, "item 1 .* the first was text"),
        ({"data": [[1, 60000]]}, "token 60000, and the model's are 0 to 50256"),
        ({"data": [{"title": "a", "body": "b"}]}, r"\['title', 'body'\].*`column`"),
        ({"data": "some text"}, "no file or folder"),
        ({"data": [[{"role": "user", "content": "Hi"}]]}, "chat template"),
        ({"stored_dtype": "int8"}, "stored_dtype must be"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(cache, tiny, options, message):
    with pytest.raises(latentd.Error, match=message):
        cache.capture("a", tiny, **{"data": TEXTS, "layers": [0], "context": 8} | QUIET | options)
    assert cache.status()["datasets"] == []
