"""What the tests of Transformers' Trainer share, in one process and on several ranks."""

import copy

import numpy as np
import torch
import transformers

OLDEST = transformers.__version__.startswith("4.46.")
"""Its Trainer carries an epoch's last batches into the next one's first step."""
VOCABULARY = 32


def arguments(folder, kind=None, **options):
    usual = {
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "num_train_epochs": 1,
        "save_strategy": "no",
        "optim": "sgd",
        "learning_rate": 0.05,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "dataloader_pin_memory": False,
    }
    return (kind or transformers.TrainingArguments)(str(folder), **usual | options)


def write_texts(cache, name="texts", count=21):
    """Samples of 2 to 9 tokens, each of which begins with its key."""
    rng = np.random.default_rng(1)
    with cache.writer(name) as writer:
        for key in range(count):
            ids = np.append(key, rng.integers(VOCABULARY, size=rng.integers(1, 9)))
            writer.add({"input_ids": ids.astype(np.int32)}, key=key)
    return cache.dataset(name)


def llama(kind=None, **options):
    """Its weights are large enough for attention across samples to show in the loss."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.5,
        **options,
    )
    return (kind or transformers.LlamaForCausalLM)(config)


def unpacked_loss(model, dataset, keys):
    """The mean over all predicted tokens, with the model run on one sample at a time."""
    losses = []
    for key in keys:
        ids = dataset[key]["input_ids"].long()
        logits = model(ids[None]).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none"))
    return torch.cat(losses).mean()


def trained_unpacked(model, dataset, steps):
    """A copy of a model, after a step of SGD on each list of keys."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for keys in steps:
        unpacked_loss(model, dataset, keys).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def keys_by_step(loader):
    steps = {}
    for pack in loader:
        steps.setdefault(pack.global_step, []).extend(pack.sample_keys[: pack.valid])
    return list(steps.values())


def distance(model, other):
    pairs = zip(model.parameters(), other.parameters(), strict=True)
    return max((a - b).abs().max().item() for a, b in pairs)


def tokenizer(**options):
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="0"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="30", pad_token="31", **options
    )


def sft_trainer(model, folder, train_loader, eval_loader=None, **options):
    import datasets
    import trl

    import latentd.hf

    options |= {"bf16": False, "gradient_checkpointing": False}
    options["dataset_kwargs"] = {"skip_prepare_dataset": True}
    trainer = trl.SFTTrainer(
        model,
        arguments(folder, trl.SFTConfig, **options),
        train_dataset=datasets.Dataset.from_dict({"input_ids": [[0]]}),
        processing_class=tokenizer(),
    )
    return latentd.hf.attach(trainer, train_loader, eval_loader)
