"""Trains a llamascopium autoencoder with llamascopium's own trainer, from a latentd loader.

latentctl --store cache import activations/gpt2 gpt2
python train_llamascopium.py --store cache --dataset gpt2 --hook-point blocks.6.hook_resid_post
"""

import argparse
import tempfile
from collections.abc import Iterator

import torch
from llamascopium import Initializer, InitializerConfig, SAEConfig, Trainer, TrainerConfig

import latentd


def activation_stream(loader: latentd.Loader) -> Iterator[dict[str, torch.Tensor]]:
    """Stands in for `ActivationFactory.process()`, without end. A dataset that was imported from
    llamascopium has its own masks, and any other gets masks that keep every row."""
    while True:
        for batch in loader:
            ones = torch.ones_like(batch["tokens"], dtype=torch.bool)
            yield {"mask": ones, "attention_mask": ones, **batch}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--store", help="by default, the daemon at $LATENTD_SOCKET")
    parser.add_argument("--dataset", default="distilgpt2", help='one with the field "tokens"')
    parser.add_argument("--hook-point", default="resid", help="the field to train on")
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--expansion-factor", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(arguments)
    hook = options.hook_point

    with latentd.connect(store=options.store) as cache, tempfile.TemporaryDirectory() as results:
        dataset = cache.dataset(options.dataset)
        fields = [f for f in (hook, "tokens", "mask", "attention_mask") if f in dataset.fields]
        stream = activation_stream(
            dataset.rows(
                options.batch_size, fields=fields, dtype=torch.float32, device=options.device
            )
        )
        probe = next(stream)

        torch.manual_seed(0)
        config = SAEConfig(
            hook_point_in=hook,
            hook_point_out=hook,
            d_model=probe[hook].shape[-1],
            expansion_factor=options.expansion_factor,
            norm_activation="batch-wise",
            device=options.device,
            dtype=torch.float32,
        )
        sae = Initializer(InitializerConfig()).initialize_sae_from_config(config, stream)
        settings = TrainerConfig(
            total_training_tokens=options.steps * options.batch_size,
            lr=options.lr,
            lr_warm_up_steps=0.05,
            n_checkpoints=0,
            exp_result_path=results,
        )
        target = sae.normalize_activations(dict(probe))[hook]
        before = (sae(target) - target).square().mean().item()
        Trainer(settings).fit(sae, stream)
        after = (sae(target) - target).square().mean().item()
    print(f"squared error {before:.6f} before, {after:.6f} after")


if __name__ == "__main__":
    main()
