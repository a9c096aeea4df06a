"""Trains a SAELens autoencoder with SAELens's own trainer, from a latentd loader.

latentctl --store cache import activations/gpt2 gpt2
python train_saelens.py --store cache --dataset gpt2 --field blocks.6.hook_resid_pre
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from sae_lens import StandardTrainingSAE, StandardTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer

import latentd


def activations(loader: latentd.Loader, field: str) -> Iterator[torch.Tensor]:
    """What SAELens calls a data provider: batches of rows, without end."""
    while True:
        for batch in loader:
            yield batch[field]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--store", help="by default, the daemon at $LATENTD_SOCKET")
    parser.add_argument("--dataset", default="distilgpt2")
    parser.add_argument("--field", default="resid")
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--features", type=int, default=1536)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, help="a folder for `SAE.load_from_disk`")
    options = parser.parse_args(arguments)

    with latentd.connect(store=options.store) as cache:
        dataset = cache.dataset(options.dataset)
        loader = dataset.rows(
            options.batch_size, fields=[options.field], dtype=torch.float32, device=options.device
        )
        provider = activations(loader, options.field)
        probe = next(provider)

        torch.manual_seed(0)
        sae = StandardTrainingSAE(
            StandardTrainingSAEConfig(
                d_in=probe.shape[-1],
                d_sae=options.features,
                l1_coefficient=0.1,
                device=options.device,
            )
        )
        # The whole dataset's mean, in place of an estimate from the first batches.
        sae.b_dec.data.copy_(dataset.stats(options.field).mean)
        settings = SAETrainerConfig(
            total_training_samples=options.steps * options.batch_size,
            train_batch_size_samples=options.batch_size,
            lr=options.lr,
            lr_end=options.lr,
            device=options.device,
        )
        before = (sae(probe) - probe).square().mean().item()
        SAETrainer(settings, sae, provider).fit()
        after = (sae(probe) - probe).square().mean().item()
    print(f"squared error {before:.6f} before, {after:.6f} after")
    if options.output:
        sae.save_inference_model(options.output)


if __name__ == "__main__":
    main()
