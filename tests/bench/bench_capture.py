"""`capture` beside the bare forward pass and SAELens's runner, and a draft model's loader."""

import shutil
import statistics
import textwrap
import time
from pydoc_data.topics import topics

import cold
import torch
import transformers
from harness import CORES, daemon, heading, isolated, report, report_rates

MODEL, LAYER, CONTEXT, BATCH, SEQUENCES = "openai-community/gpt2", 5, 256, 16, 32
ROUNDS = 3
WIDTH, LAYERS = 576, ["layer_2", "layer_15", "layer_27"]


def seconds_of(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@torch.inference_mode()
def bare(model, tokens):
    for batch in tokens.split(BATCH):
        model(batch, use_cache=False)


def sae_lens_seconds(folder, tokens):
    """It gets token ids, and its model is loaded before the clock starts."""
    import datasets
    from sae_lens import CacheActivationsRunner, CacheActivationsRunnerConfig

    config = CacheActivationsRunnerConfig(
        dataset_path="text",
        model_name=MODEL,
        model_class_name="AutoModelForCausalLM",
        model_batch_size=BATCH,
        hook_name=f"transformer.h.{LAYER}",
        d_in=768,
        training_tokens=tokens.numel(),
        # It fills a whole buffer, however few tokens are asked for.
        buffer_size_gb=(tokens.numel() + 1) * 768 * 4 / 1e9,
        context_size=CONTEXT,
        new_cached_activations_path=str(folder),
        prepend_bos=False,
        device="cpu",
    )
    assert config.n_buffers * config.n_tokens_in_buffer == tokens.numel()
    rows = datasets.Dataset.from_dict({"tokens": tokens.tolist() * 2})
    return seconds_of(CacheActivationsRunner(config, override_dataset=rows).run)


def run_capture(cache, folder, with_peers):
    texts = textwrap.wrap(" ".join(" ".join(topics.values()).split()), 2000)
    model, cut = (transformers.AutoModel.from_pretrained(MODEL).eval() for _ in range(2))
    cut.h, cut.ln_f = cut.h[: LAYER + 1], torch.nn.Identity()
    options = {"layers": LAYER, "context": CONTEXT, "batch_tokens": BATCH * CONTEXT}
    options |= {"tokens": SEQUENCES * CONTEXT, "progress": False}
    options["preprocessor"] = transformers.AutoTokenizer.from_pretrained(MODEL)
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(seconds_of(lambda: cache.capture("gpt2", model, texts, **options)))
        dataset = cache.dataset("gpt2")
        tokens = torch.stack([dataset.read(key, fields=["tokens"])["tokens"] for key in dataset])
        cache.remove("gpt2")
        theirs.append(seconds_of(lambda tokens=tokens: bare(cut, tokens)))
    seconds = statistics.median(ours)
    report("Tokens a second, tokenising and the commit included", f"{tokens.numel() / seconds:.0f}")
    ratio = statistics.median(theirs) / seconds
    report("Over the bare forward pass, cut at that layer", f"{ratio:.2f}x", ratio, at_least=0.95)
    if with_peers:
        ratio = isolated(sae_lens_seconds, folder / "saelens", tokens) / seconds
        report("Over SAELens's cache runner", f"{ratio:.2f}x", ratio, at_least=1.5)


class Files(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return torch.load(self.paths[index])


def concatenated(samples):
    return {name: torch.cat([sample[name] for sample in samples]) for name in samples[0]}


def files_rate(folder):
    """The better of no workers and one for each core."""
    rates = []
    for workers in (0, CORES):
        cold.evict(folder)
        loader = torch.utils.data.DataLoader(
            Files(folder),
            16,
            shuffle=True,
            num_workers=workers,
            collate_fn=concatenated,
            multiprocessing_context="fork" if workers else None,
        )
        start = time.perf_counter()
        size = sum(tensor.nbytes for batch in loader for tensor in batch.values())
        rates.append(size / (time.perf_counter() - start))
    return max(rates)


def run_draft(folder, size, limit):
    """Conversations of 32 to 2,048 tokens, with SmolLM2's width."""
    (files := folder / "files").mkdir()
    options = {"max_tokens": 8192, "by": "tokens", "mask": "loss_mask", "window": limit // 8}
    load = cold.Load(folder / "draft", "draft", "packs", options | {"combine": {"layers": LAYERS}})
    torch.manual_seed(0)
    states = torch.randn(2048, 4, WIDTH).bfloat16()
    with daemon(load.store) as cache, cache.writer(load.name) as writer:
        while size > 0:
            length = int(torch.randn(()).add(6).exp().clamp(32, 2048))
            sample = {"tokens": torch.arange(length), "loss_mask": torch.arange(length) > 16}
            sample["last_hidden_state"] = states[:length, 3].clone()
            key = writer.add(sample | dict(zip(LAYERS, states[:length].unbind(1), strict=False)))
            torch.save(sample | {"layers": states[:length, :3].clone()}, files / f"{key}.ckpt")
            size -= states[:length].nbytes
    rounds = [
        (cold.within(limit, cold.one_epoch, load).rate, cold.within(limit, files_rate, files))
        for _ in range(ROUNDS)
    ]
    rates = map(statistics.median, zip(*rounds, strict=True))
    report_rates("A draft model's packs, cold, over a file for each sample", *rates, at_least=3)
    shutil.rmtree(files)
    shutil.rmtree(load.store)


def run(folder, size, limit, with_peers):
    heading(f"Capturing layer {LAYER} of GPT-2")
    torch.set_num_threads(CORES)
    with daemon(folder / "capture") as cache:
        run_capture(cache, folder, with_peers)
    if reason := cold.obstacle():
        report("A draft model's packs, cold", f"skipped: {reason}")
    else:
        run_draft(folder, 2 * size, limit)
