"""Trains a small sparse autoencoder on cached activations, on any number of ranks.

    torchrun --nproc-per-node 2 train_sae.py --store cache --checkpoint run --steps 100
    torchrun --nproc-per-node 4 train_sae.py --store cache --checkpoint run --steps 200

The second command goes on from the first, and sees the batches that one long run would have.
"""

import argparse
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import latentd


class Autoencoder(nn.Module):
    def __init__(self, width: int, features: int, sparsity: float = 0.02) -> None:
        super().__init__()
        self.encoder = nn.Linear(width, features)
        self.decoder = nn.Linear(features, width)
        self.sparsity = sparsity

    def forward(self, activations: torch.Tensor) -> torch.Tensor:
        """The loss on rows that are scaled to a mean square of 1."""
        target = nn.functional.rms_norm(activations, activations.shape[-1:])
        features = self.encoder(target).relu()
        error = (self.decoder(features) - target).square().mean()
        return error + self.sparsity * features.mean()


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, loader: latentd.Loader
) -> Iterator[float]:
    """Takes steps for ever, and yields each one's loss over the global batch."""
    while True:
        for batch in loader:
            loss = model(batch["resid"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total = loss.detach()
            if dist.is_initialized():
                dist.all_reduce(total)
            yield total.item() / loader.mesh.data[1]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--store", help="by default, the daemon at $LATENTD_SOCKET")
    parser.add_argument("--dataset", default="distilgpt2", help='one with the field "resid"')
    parser.add_argument("--global-batch-size", type=int, default=1024)
    parser.add_argument("--features", type=int, default=1536)
    parser.add_argument("--steps", type=int, default=100, help="stop after this step")
    parser.add_argument("--checkpoint", type=Path, help="resume from this folder, and save to it")
    options = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")

    dataset = latentd.connect(store=options.store).dataset(options.dataset)
    loader = dataset.rows(
        global_batch_size=options.global_batch_size, fields=["resid"], dtype=torch.float32
    )
    torch.manual_seed(0)
    model: nn.Module = Autoencoder(dataset[dataset.keys()[0]]["resid"].shape[-1], options.features)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    def checkpoint() -> dict[str, object]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader}

    if options.checkpoint and options.checkpoint.exists():
        state = checkpoint()
        dcp.load(state, checkpoint_id=options.checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    done = loader.epoch * len(loader) + loader.step
    losses = itertools.islice(train(model, optimizer, loader), max(0, options.steps - done))
    for step, loss in enumerate(losses, done + 1):
        if loader.mesh.data[0] == 0:
            print(f"step {step} loss {loss:.8f}")

    if options.checkpoint:
        dcp.save(checkpoint(), checkpoint_id=options.checkpoint)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
