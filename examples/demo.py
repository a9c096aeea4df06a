"""Caches a layer of distilgpt2 over Python's own manual, and trains a sparse autoencoder on it."""

import argparse
import itertools
import statistics
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tqdm import tqdm
from train_sae import Autoencoder, train

import latentd

NAME, MODEL, LAYER = "distilgpt2", "distilbert/distilgpt2", 3
WIDTH, END_OF_TEXT = 768, 50256


def passages(count: int) -> list[str]:
    return textwrap.wrap(" ".join(" ".join(topics.values()).split()), 480)[:count]


def encode(writer: latentd.Writer, texts: list[str], keys: list[int]) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    model = transformers.AutoModel.from_pretrained(MODEL).eval()
    model.h, model.ln_f = model.h[:LAYER], torch.nn.Identity()

    with tqdm(total=len(keys), desc="encoding", unit="passage") as bar, torch.inference_mode():
        for first in range(0, len(keys), 8):
            part = keys[first : first + 8]
            inputs = tokenizer(
                ["<|endoftext|>" + texts[key] for key in part], padding=True, return_tensors="pt"
            )
            resid = model(**inputs, use_cache=False).last_hidden_state
            fields = {"resid": resid.bfloat16(), "tokens": inputs.input_ids}
            writer.add_batch(fields, keys=part, mask=inputs.attention_mask)
            bar.update(len(part))


def cache_activations(cache: latentd.Cache, texts: list[str]) -> latentd.Dataset:
    fingerprint = {"model": MODEL, "layer": LAYER, "text": "pydoc topics"}
    with cache.writer(NAME, fingerprint) as writer:
        writer.commit()  # Publishes whatever an interrupted run had flushed.
        missing = sorted(set(range(len(texts))) - set(cache.dataset(NAME).keys()))
        if missing:
            encode(writer, texts, missing)
    print(f"Encoded {len(missing)} passages; {len(texts) - len(missing)} were cached already.")
    return cache.dataset(NAME)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", default=".cache/demo")
    parser.add_argument("--passages", type=int, default=400)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    with latentd.connect(store=options.store) as cache:
        dataset = cache_activations(cache, passages(options.passages))
        loader = dataset.rows(
            1024, fields=["resid"], ignore={"tokens": [END_OF_TEXT]}, dtype=torch.float32
        )
        torch.manual_seed(0)
        model = Autoencoder(WIDTH, 2 * WIDTH)
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

        start = time.perf_counter()
        steps = itertools.islice(train(model, optimizer, loader), options.steps)
        losses = list(tqdm(steps, total=options.steps, desc="training", unit="step"))
        elapsed, stats = time.perf_counter() - start, loader.stats()
        print(f"Loss fell from {losses[0]:.3f} to {statistics.mean(losses[-5:]):.3f}.")
        rate = stats["batches"] * loader.global_batch_size / elapsed
        waited = stats["waited_seconds"] / elapsed
        print(f"Trained on {rate:,.0f} rows/s, and waited for data {waited:.2%} of the time.")

        start = time.perf_counter()
        served = sum(batch["resid"].nbytes for _ in range(20) for batch in loader)
        rate = served / (time.perf_counter() - start) / 1e9
        print(f"Without training, the loader serves {rate:.1f} GB/s.\n", flush=True)
        subprocess.run(
            [Path(sys.executable).with_name("latentctl"), "--store", options.store, "status"],
            check=True,
        )


if __name__ == "__main__":
    main()
