"""Caches a layer of distilgpt2 in a bucket, and trains on it from nodes with empty disks.

    python train_from_bucket.py s3://bucket/distilgpt2   # with the usual AWS variables or profile
    python train_from_bucket.py /shared/distilgpt2       # or in a folder that all nodes see

Two nodes encode the text. Four others train a sparse autoencoder, and are killed on the way. Two
new ones go on from the checkpoint, and get the batches of a run that was never interrupted. Here
each node is a process with a daemon and a store of its own.
"""

import argparse
import hashlib
import itertools
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from train_sae import Autoencoder

import latentd

MODEL, WIDTH, LENGTH = "distilbert/distilgpt2", 768, 128


def capture(cache: latentd.Cache, options: argparse.Namespace) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL).eval()
    model.h, model.ln_f = model.h[: options.layer], torch.nn.Identity()
    text = itertools.chain.from_iterable(
        tokenizer(topic).input_ids for topic in itertools.cycle(topics.values())
    )
    corpus = torch.tensor(list(itertools.islice(text, options.sequences * LENGTH))).view(-1, LENGTH)
    encoded = []

    @torch.inference_mode()
    def encode(keys: list[int]) -> list[dict[str, torch.Tensor]]:
        encoded.extend(keys)
        resid = model(corpus[keys], use_cache=False).last_hidden_state.bfloat16()
        return [{"resid": x, "tokens": corpus[key]} for x, key in zip(resid, keys, strict=True)]

    fingerprint = {"model": MODEL, "layer": options.layer}
    keys = range(len(corpus))
    cache.fill(
        options.location, keys, encode, fingerprint=fingerprint, batch_size=4, progress=False
    )
    print(f"Node {dist.get_rank()} encoded {len(encoded)} sequences.", flush=True)


def train(
    cache: latentd.Cache, options: argparse.Namespace, run: str, kill_at: int | None = None
) -> None:
    """Goes on from the run's checkpoint if there is one, and logs each step's batch and loss."""
    loader = cache.dataset(options.location).rows(
        global_batch_size=options.batch_size, fields=["resid"], dtype=torch.float32
    )
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Autoencoder(WIDTH, options.features))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint = options.folder / f"{run}.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    steps = range(loader.epoch * len(loader) + loader.step + 1, options.steps + 1)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, batch in zip(steps, batches, strict=False):
        loss = model(batch["resid"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        whole, total = torch.empty(options.batch_size, WIDTH), loss.detach()
        dist.all_gather(list(whole.chunk(dist.get_world_size())), batch["resid"])
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            checksum = hashlib.sha256(whole.numpy()).hexdigest()[:16]
            with (options.folder / f"{run}.log").open("a") as log:
                print(step, checksum, total.item() / dist.get_world_size(), file=log)
            if step % options.save_every == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
        if step == kill_at:
            dist.barrier()
            os.kill(cache.status()["pid"], signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)


def on_new_nodes(count: int, work: Callable[..., None], *arguments: object, code: int = 0) -> None:
    """Calls `work` on each, and expects them to exit with `code`. Their disks are then deleted."""

    def node(rank: int) -> None:
        dist.init_process_group("gloo", f"file://{disks}/group", rank=rank, world_size=count)
        with latentd.connect(store=f"{disks}/{rank}") as cache:
            work(cache, *arguments)
            dist.barrier()
            os.kill(cache.status()["pid"], signal.SIGKILL)

    with tempfile.TemporaryDirectory() as disks:
        start = multiprocessing.get_context("fork").Process
        nodes = [start(target=node, args=(rank,), daemon=True) for rank in range(count)]
        for process in nodes:
            process.start()
        for process in nodes:
            process.join()
            if process.exitcode != code:
                raise SystemExit(f"A node failed with the code {process.exitcode}.")


def read_log(path: Path) -> list[tuple[int, str, float]]:
    lines = (line.split() for line in path.read_text().splitlines())
    return [(int(step), checksum, float(loss)) for step, checksum, loss in lines]


def run(options: argparse.Namespace) -> None:
    kill_at = options.steps // 2
    on_new_nodes(2, capture, options)
    on_new_nodes(4, train, options, "killed", kill_at, code=-signal.SIGKILL)
    print(f"Four nodes were killed after step {kill_at}.", flush=True)
    on_new_nodes(2, train, options, "killed")
    on_new_nodes(1, train, options, "whole")

    killed, whole = (read_log(options.folder / f"{name}.log") for name in ("killed", "whole"))
    print(f"Two empty nodes went on with step {killed[kill_at][0]}.")
    same = sum(checksum == whole[step - 1][1] for step, checksum, _ in killed)
    print(f"{same} of their {len(killed)} batches were those of an uninterrupted run on one node.")
    print(f"The loss fell from {killed[0][2]:.5f} to {killed[-1][2]:.5f}.")
    print(f"Uninterrupted, it fell from {whole[0][2]:.5f} to {whole[-1][2]:.5f}.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("location", help="s3://, gs:// or az://, or a path with a slash")
    parser.add_argument("--sequences", type=int, default=32, help=f"of {LENGTH} tokens")
    parser.add_argument("--layer", type=int, default=1)
    parser.add_argument("--features", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=256, help="over all nodes")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--save-every", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        options.folder = Path(folder)
        run(options)


if __name__ == "__main__":
    main()
