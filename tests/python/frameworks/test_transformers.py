"""Transformers' Trainer on one rank: packs, collators, evaluation, checkpoints and refusals."""

import gc
import json
import re
import runpy
import sys

import differential
import numpy as np
import pytest
import torch
import trainers
import transformers
from support import ROOT, flat
from trainers import OLDEST, arguments, distance, llama, unpacked_loss

import latentd
from latentd.hf import Trainer, attach

pytestmark = pytest.mark.filterwarnings("error::latentd.DataWarning")
EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}


@pytest.fixture(autouse=True)
def _surroundings():
    gc.freeze()  # Each run of a Trainer collects garbage, which would walk through all modules.
    yield
    gc.unfreeze()


@pytest.fixture
def texts(cache):
    return trainers.write_texts(cache)


@pytest.fixture
def samples(cache):
    """25 samples, for `differential.Model`."""
    differential.write_datasets(cache)
    return cache.dataset("samples")


@pytest.fixture
def make(tmp_path):
    def make(loader, model=None, parts=None, **options):
        model, args = model or differential.Model(), arguments(tmp_path, **options)
        return attach(transformers.Trainer(model, args, **parts or {}), loader)

    return make


def seen(trainer, checkpoint=None):
    trainer.train(checkpoint and f"{trainer.args.output_dir}/checkpoint-{checkpoint}")
    return trainer.model.seen


def epochs_of(loader, epochs=1):
    return [batch["id"].flatten().tolist() for _ in range(epochs) for batch in loader]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("layout", [{}, {"pad_multiple": 4}, {"padded": True}], ids=str)
def test_packs_train_as_their_samples_do_one_by_one(make, texts, attention, layout):
    options = {"max_tokens": 24, "packs_per_step": 2} | layout
    model = llama(attn_implementation=attention)
    steps = trainers.keys_by_step(texts.packs(**options))
    expected = trainers.trained_unpacked(model, texts, steps)
    assert distance(model, expected) > 1e-2
    trainer = make(texts.packs(**options), model)
    assert trainer.train().global_step == len(steps) > 1
    assert distance(model, expected) < 1e-5
    loss = trainer.evaluate(texts.packs(**options, drop_last=False))["eval_loss"]
    assert loss == pytest.approx(unpacked_loss(model, texts, range(21)).item(), rel=1e-5)


@pytest.mark.skipif(OLDEST, reason="its collator gives no offsets")
def test_a_pack_is_what_the_flattening_collator_makes_of_its_samples(make, cache):
    with cache.writer("chats") as writer:
        for length in range(3, 12):
            ids = torch.arange(length)
            labels = ids.masked_fill(ids == 1, -100)
            writer.add({"input_ids": ids, "labels": labels, "attention_mask": ids >= 0, "n": ids})
    chats = cache.dataset("chats")
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    trainer = make(chats.packs(20), llama())
    for inputs, pack in zip(trainer.get_train_dataloader(), chats.packs(20), strict=True):
        torch.testing.assert_close(dict(inputs), collator([chats[k] for k in pack.sample_keys]))
    assert trainer.train().global_step == len(chats.packs(20))


@pytest.mark.skipif(OLDEST, reason="TRL needs a newer Transformers")
@pytest.mark.filterwarnings("ignore:.*return_outputs")
def test_sft_trainer_trains_evaluates_and_resumes(texts, tmp_path):
    def run(checkpoint=None, **options):
        held_out = texts.samples(21, pad=["input_ids"])
        loader = texts.packs(16, packs_per_step=2)
        trainer = trainers.sft_trainer(llama(), tmp_path, loader, held_out, **options)
        trainer.train(checkpoint)
        return trainer

    steps = trainers.keys_by_step(texts.packs(16, packs_per_step=2))
    expected = trainers.trained_unpacked(llama(), texts, steps)
    assert distance(run(**EVERY_STEP).model, expected) < 1e-5
    trainer = run(str(tmp_path / "checkpoint-2"))
    assert (type(trainer).__name__, trainer.state.global_step) == ("SFTTrainer", len(steps))
    assert distance(trainer.model, expected) < 1e-5
    loss = pytest.approx(unpacked_loss(expected, texts, range(21)).item(), rel=1e-5)
    assert trainer.evaluate()["eval_loss"] == loss
    assert trainer.evaluate({"all": texts.packs(16, drop_last=False)})["eval_all_loss"] == loss


def test_models_that_would_mix_a_packs_samples_are_refused(make, texts):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 32}
    bert = transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=8, **sizes))
    bloom = transformers.BloomForCausalLM(transformers.BloomConfig(**sizes))
    for model in (bert, bloom, llama(transformers.LlamaForSequenceClassification)):
        with pytest.raises(latentd.UsageError, match=f"{type(model).__name__} would.*padded=True"):
            make(texts.packs(16), model).train()


@pytest.mark.parametrize("name", ["Mistral", "Qwen2", "Gemma2", "Phi3", "GPTNeoX"])
def test_other_decoders_keep_a_packs_samples_apart(make, texts, name):
    config = getattr(transformers, f"{name}Config")(
        **{"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8},
        **{"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 32},
        **{"initializer_range": 0.5, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1},
    )
    model = getattr(transformers, f"{name}ForCausalLM")(config).eval()
    loss = make(None, model).evaluate(texts.packs(60, drop_last=False))["eval_loss"]
    assert loss == pytest.approx(unpacked_loss(model, texts, range(21)).item(), rel=1e-4)


def test_a_model_of_ones_own_gets_packs_with_their_attributes(samples, tmp_path):
    class Noting(Trainer):
        def compute_loss(self, model, inputs, **options):
            offsets.append(inputs.cu_seqlens["x"].tolist())
            return super().compute_loss(model, inputs, **options)

    offsets = []
    Noting(differential.Model(), arguments(tmp_path), train_dataset=samples.packs(6)).train()
    assert offsets == [pack.cu_seqlens["x"].tolist() for pack in samples.packs(6)]


def test_accumulation_takes_whole_steps_of_packs(make, samples):
    loader = samples.packs(6, packs_per_step=2)
    assert len(loader) == 10
    for given in (1, 2):
        assert make(loader, gradient_accumulation_steps=given).train().global_step == 5
    with pytest.raises(latentd.ConflictError, match=r"2 packs.* is 3; set it to 2"):
        make(loader, gradient_accumulation_steps=3).train()


def test_padded_samples_get_a_mask_and_their_padding_no_label(make, cache):
    with cache.writer("d") as writer:
        for ids in ([1, 2, 3], [4]):
            writer.add({"input_ids": torch.tensor(ids), "labels": torch.tensor(ids)})
    for parts in ({}, {"processing_class": trainers.tokenizer()}):
        loader = cache.dataset("d").samples(2, pad=["input_ids", "labels"], shuffle=False)
        [inputs] = make(loader, llama(pad_token_id=31), parts).get_train_dataloader()
        assert {name: value.tolist() for name, value in inputs.items()} == {
            "input_ids": [[1, 2, 3], [4, 31, 31]],
            "labels": [[1, 2, 3], [4, -100, -100]],
            "attention_mask": [[1, 1, 1], [1, 0, 0]],
        }


@pytest.mark.parametrize("kind", ["samples", "packs"])
def test_a_collator_gets_the_samples_without_their_padding(make, texts, kind):
    def loader():
        if kind == "packs":
            return texts.packs(24, pad_multiple=4)
        return texts.samples(4, pad=["input_ids"])

    tokenizer = trainers.tokenizer(padding_side="left")
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    batches = make(loader(), llama(), {"data_collator": collator}).get_train_dataloader()
    for inputs, batch in zip(batches, loader(), strict=True):
        lists = [{"input_ids": texts[key]["input_ids"].tolist()} for key in batch.sample_keys]
        torch.testing.assert_close(dict(inputs), dict(collator(lists)))


def test_a_collator_of_ones_own_gets_tensors_and_unused_fields_on_request(make, numbers):
    def collate(rows):
        x = torch.stack([row["x"][:4] for row in rows])
        return {"id": torch.stack([-row["id"] for row in rows]), "x": 0 * x, "labels": x[:, 0]}

    trainer = make(numbers.rows(250), parts={"data_collator": collate})
    assert seen(trainer) == [(-batch["id"]).tolist() for batch in numbers.rows(250)]
    for removes, fields in ((True, {"x"}), (False, {"x", "id"})):
        model = type("Model", (torch.nn.Linear,), {"forward": lambda self, x: x})(1, 1)
        batches = make(numbers.rows(250), model, remove_unused_columns=removes)
        assert set(next(iter(batches.get_train_dataloader()))) == fields


def test_data_seed_is_the_loaders_seed(make, samples):
    loader = samples.samples(4)
    for seed in (7, 8):
        assert seen(make(loader, data_seed=seed)) == epochs_of(samples.samples(4, seed=seed))
    assert loader.state_dict()["seed"] == 8
    with pytest.raises(latentd.ConflictError, match=r"seed=3 .* data_seed=7"):
        make(samples.samples(4, seed=3), data_seed=7).train()


def test_evaluation_and_prediction_count_each_sample_once(make, samples):
    def count(prediction, compute_result):
        calls.append((len(prediction.predictions), compute_result))
        return {"batches": len(calls)}

    loader = samples.samples(11, drop_last=False, shuffle=False)
    output = make(None).predict(loader)
    labels = np.stack([samples[key]["labels"] for key in range(25)])
    np.testing.assert_array_equal(output.label_ids, labels)
    error = ((output.predictions - labels) ** 2).mean()
    assert output.metrics["test_loss"] == pytest.approx(error)
    calls = []
    trainer = make(None, parts={"compute_metrics": count}, batch_eval_metrics=True)
    assert attach(trainer, None, {"a": loader}).evaluate()["eval_a_loss"] == pytest.approx(error)
    assert calls == [(11, False), (11, False), (3, True)]


def test_one_loader_serves_training_and_evaluation(samples, tmp_path):
    args, loader = arguments(tmp_path, eval_strategy="steps", eval_steps=2), samples.samples(4)
    trainer = Trainer(differential.Model(), args, train_dataset=loader, eval_dataset=loader)
    assert seen(trainer) == epochs_of(samples.samples(4))
    assert sum("eval_loss" in entry for entry in trainer.state.log_history) == 3


def test_a_look_at_a_batch_and_a_second_run_start_from_the_beginning(make, samples):
    trainer, expected = make(samples.samples(4)), epochs_of(samples.samples(4))
    next(iter(trainer.get_train_dataloader()))
    assert seen(trainer) == expected
    assert seen(trainer) == expected * 2


def test_a_resume_keeps_the_schedule_the_random_state_and_callbacks(make, texts, tmp_path):
    def run(checkpoint=None, **options):
        options |= {"optim": "adamw_torch", "lr_scheduler_type": "linear", "num_train_epochs": 2}
        trainer = make(texts.packs(30), llama(attention_dropout=0.5), **options)
        trainer.train(checkpoint and str(tmp_path / f"checkpoint-{checkpoint}"))
        return trainer

    whole = run(**EVERY_STEP)
    steps = whole.state.global_step // 2
    again = run(1, restore_callback_states_from_checkpoint=True, **EVERY_STEP)
    assert distance(again.model, whole.model) == 0
    for checkpoint in (steps, steps + 1):
        assert distance(run(checkpoint).model, whole.model) == 0


def test_accumulation_can_change_more_than_once(make, samples):
    def run(accumulation, checkpoint, **options):
        options |= {"gradient_accumulation_steps": accumulation, "num_train_epochs": 3}
        return seen(make(samples.samples(2), **options), checkpoint)

    expected = epochs_of(samples.samples(2), 3)
    assert run(6, None, **EVERY_STEP) == expected
    assert run(1, 1, max_steps=12) == expected[6:17]
    assert run(1, 1, **EVERY_STEP) == expected[6:]
    assert run(1, 9) == expected[14:]
    assert run(4, 7) == expected[12:]
    assert run(1, 31) == []


def test_a_resume_takes_up_new_data_after_its_epoch(make, cache, samples):
    before = seen(make(samples.samples(4), **EVERY_STEP))
    with cache.writer("more") as writer:
        for key in range(25):
            writer.add(samples[key], key=key)
    first = cache.dataset("more")
    assert seen(make(first.samples(4), **EVERY_STEP)) == before
    with cache.writer("more") as writer:
        for key in range(25, 40):
            writer.add(samples[0] | {"id": torch.tensor([key, key])}, key=key)
    grown = cache.dataset("more")
    later = epochs_of(grown.samples(4), 3)[10:]
    for checkpoint in (2, 6):
        trainer = make(grown.samples(4, on_new_data="next_epoch"), num_train_epochs=3)
        assert seen(trainer, checkpoint) == before[checkpoint:] + later


@pytest.mark.parametrize("step", [2, 6, 7])
def test_checkpoints_of_the_first_release_resume(samples, tmp_path, step):
    """They hold only the loader's state, whose seed `data_seed` did not change."""

    def trainer(**options):
        args = arguments(tmp_path, num_train_epochs=2, **options)
        return Trainer(differential.Model(), args, train_dataset=samples.samples(4))

    whole, loader = seen(trainer(**EVERY_STEP)), samples.samples(4)
    loader.set_epoch((step - 1) // 6)
    path = tmp_path / f"checkpoint-{step}/trainer_state.json"
    state = json.loads(path.read_text())
    position = loader.state_dict(step - 6 * loader.epoch)
    old = {"args": {}, "attributes": {}, "loader": position}
    state["stateful_callbacks"]["LatentdPosition"] = old
    path.write_text(json.dumps(state))
    assert seen(trainer(data_seed=9), step) == whole[step:]


def test_a_checkpoint_of_a_dataloader_needs_ignore_data_skip(make, samples, tmp_path):
    args = arguments(tmp_path, per_device_train_batch_size=4, num_train_epochs=2, **EVERY_STEP)
    dataset = [samples[key] for key in range(24)]
    assert len(flat(seen(Trainer(differential.Model(), args, train_dataset=dataset)))) == 96
    with pytest.raises(latentd.NotFoundError, match="ignore_data_skip=True"):
        seen(make(samples.samples(4), num_train_epochs=2), 8)
    trainer = make(samples.samples(4), num_train_epochs=2, ignore_data_skip=True, **EVERY_STEP)
    assert seen(trainer, 8) == epochs_of(samples.samples(4), 2)[6:10]


def test_what_cannot_work_is_refused_at_the_start(make, samples, texts):
    with pytest.raises(latentd.InvalidError, match="not a Dataset"):
        make(samples)
    with pytest.raises(latentd.InvalidError, match=r"transformers\.Trainer, not a Model"):
        attach(differential.Model(), samples.samples(4))
    with pytest.raises(latentd.InvalidError, match="numpy"):
        make(samples.samples(4, framework="numpy")).train()
    with pytest.raises(latentd.UsageError, match=r"none of the fields \['input_ids'\]"):
        make(texts.packs(16)).train()
    with pytest.raises(latentd.UsageError, match="cp_size"):
        make(texts.packs(16, mesh=latentd.Mesh(context=(0, 2))), llama()).train()


@pytest.mark.skipif(OLDEST, reason="once is enough for a real model")
def test_the_example_gives_smollm2_the_loss_of_its_samples_unpacked(
    daemon, tmp_path, monkeypatch, capsys
):
    flags = ["--paragraphs=8", "--steps=2", "--effective-batch-size=4", "--max-tokens=48"]
    monkeypatch.setattr(sys, "argv", ["", *flags, "--longest=24", f"--output={tmp_path}"])
    monkeypatch.setenv("LATENTD_SOCKET", str(daemon.socket))
    runpy.run_path(str(ROOT / "examples/finetune_smollm.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert int(re.search(r"steps of (\d+) packs", output)[1]) > 1
    losses = np.array(re.findall(r"packed (\S+) unpacked (\S+)", output), float)
    assert losses.shape == (2, 2)
    np.testing.assert_allclose(losses[:, 0], losses[:, 1], rtol=1e-4)
