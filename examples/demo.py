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

MODEL, LAYER, WIDTH = "distilbert/distilgpt2", 2, 768


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", default=".cache/latentd-demo")
    parser.add_argument("--tokens", type=int, default=40_000)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    with latentd.connect(store=options.store) as cache:
        passages = textwrap.wrap(" ".join(" ".join(topics.values()).split()), 480)
        dataset = cache.capture(
            "distilgpt2",
            MODEL,
            passages,
            hooks={"resid": f"h.{LAYER}"},
            context=128,
            tokens=options.tokens,
            stored_dtype=torch.bfloat16,
        )
        print(f"The cache has {dataset.num_rows:,} tokens, in version {dataset.version}.")
        loader = dataset.rows(1024, fields=["resid"], skip_first=1, dtype=torch.float32)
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
