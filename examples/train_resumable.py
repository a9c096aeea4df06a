"""Trains a sparse autoencoder in a job that may be stopped at any moment.

    torchrun --nproc-per-node 2 train_resumable.py --dataset /shared/gpt2 --checkpoint run.pt

Run again, on any nodes, it goes on from its last checkpoint with the batches that one unbroken run
would have had. deploy/slurm and deploy/kubernetes both start it.
"""

import argparse
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from train_sae import Autoencoder

import latentd


def save(state: dict[str, Any], path: Path) -> None:
    """A job that is killed meanwhile leaves the old checkpoint whole."""
    draft = path.with_name(path.name + ".new")
    with draft.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def epochs(loader: latentd.Loader) -> Iterator[latentd.Batch]:
    while True:
        yield from loader


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--store", help="by default, the daemon at $LATENTD_SOCKET")
    parser.add_argument("--dataset", required=True, help='a name or location, with "resid"')
    parser.add_argument("--checkpoint", type=Path, required=True, help="a file that all nodes see")
    parser.add_argument("--global-batch-size", type=int, default=4096)
    parser.add_argument("--features", type=int, default=1536)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    dataset = latentd.connect(store=options.store).dataset(options.dataset)
    loader = dataset.rows(
        global_batch_size=options.global_batch_size,
        fields=["resid"],
        dtype=torch.float32,
        device=device,
    )
    torch.manual_seed(0)
    width = dataset[dataset.keys()[0]]["resid"].shape[-1]
    model = torch.nn.parallel.DistributedDataParallel(
        Autoencoder(width, options.features).to(device)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader}
    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    done = loader.epoch * len(loader) + loader.step
    batches = itertools.islice(epochs(loader), max(0, options.steps - done))
    for step, batch in enumerate(batches, done + 1):
        loss = model(batch["resid"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and (step % options.save_every == 0 or step == options.steps):
            save({name: part.state_dict() for name, part in parts.items()}, options.checkpoint)
            print(f"step {step} loss {loss.item():.8f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
