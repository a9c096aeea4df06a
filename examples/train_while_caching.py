"""Trains two sparse autoencoders on a layer of distilgpt2 while that is being cached, on a disk
that holds only a part of it.

One producer and two trainers run as processes of their own. The producer is killed on the way and
started again, and each trainer shows that it still got every token once.
"""

import argparse
import hashlib
import itertools
import multiprocessing
import tempfile
import time
from pydoc_data.topics import topics

import numpy as np
import torch
from train_sae import Autoencoder

import latentd

NAME, MODEL, WIDTH = "distilgpt2", "distilbert/distilgpt2", 768
LENGTH, AT_ONCE = 128, 4
TRAINERS = {"sparse": 0.1, "dense": 0.01}


def checksum(tokens: np.ndarray) -> str:
    return hashlib.sha256(tokens.astype(np.int64).tobytes()).hexdigest()[:16]


def produce(options: argparse.Namespace) -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL).eval()
    model.h, model.ln_f = model.h[: options.layer], torch.nn.Identity()
    text = itertools.chain.from_iterable(
        tokenizer(topic).input_ids for topic in itertools.cycle(topics.values())
    )
    corpus = torch.tensor(list(itertools.islice(text, options.sequences * LENGTH))).view(-1, LENGTH)

    cache = latentd.connect(store=options.store)
    fingerprint = {"model": MODEL, "layer": options.layer}
    with cache.writer(NAME, fingerprint, size_limit=options.limit << 20) as writer:
        # The next key counts what is durable, whether it is still kept or has been dropped.
        print(f"The producer starts at sequence {writer.next_key}.", flush=True)
        for first in range(writer.next_key, len(corpus), AT_ONCE):
            tokens = corpus[first : first + AT_ONCE]
            with torch.inference_mode():
                resid = model(tokens, use_cache=False).last_hidden_state
            writer.add_batch({"resid": resid, "tokens": tokens})
        writer.finish()
    print(
        f"The producer wrote {corpus.numel()} tokens, with the checksum {checksum(corpus.numpy())}."
    )


def follow(options: argparse.Namespace, name: str) -> latentd.Loader:
    dataset = latentd.connect(store=options.store).dataset(NAME, wait=600)
    window = (options.limit << 20) // 4
    return dataset.rows(512, follow=True, cursor=name, window=window, drop_last=False)


def train(options: argparse.Namespace, name: str) -> None:
    torch.manual_seed(0)
    model = Autoencoder(WIDTH, options.features, TRAINERS[name])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    seen, rows, losses = np.full((options.sequences, LENGTH), -1), 0, []
    for batch in follow(options, name):
        loss = model(batch["resid"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seen[batch.sample_ids, batch.positions] = batch["tokens"]
        rows += batch.valid
    print(
        f"Trainer {name!r} got {rows} tokens, with the checksum {checksum(seen)}; its loss fell "
        f"from {losses[0]:.3f} to {losses[-1]:.3f}."
    )


def run(options: argparse.Namespace) -> None:
    def start(target, *arguments):
        process = processes.Process(target=target, args=(options, *arguments), daemon=True)
        process.start()
        return process

    torch.set_num_threads(1)
    processes = multiprocessing.get_context("fork")
    producer = start(produce)
    # A cursor outlives its loader. With both in place, neither trainer can start too late.
    for name in TRAINERS:
        follow(options, name).close()
    others = [start(train, name) for name in TRAINERS]

    cache, most, killed = latentd.connect(store=options.store), 0, False
    while any(process.is_alive() for process in [producer, *others]):
        if failed := [process for process in [producer, *others] if process.exitcode]:
            raise SystemExit(f"A process failed with the code {failed[0].exitcode}.")
        report = cache.show(NAME)
        most = max(most, report["disk_bytes"])
        if report["dropped_samples"] and not killed:
            producer.kill()
            producer.join()
            print("The producer was killed.", flush=True)
            producer, killed = start(produce), True
        time.sleep(0.05)
    total = options.sequences * LENGTH * WIDTH * 4
    print(f"{total / 2**20:.0f} MiB went through at most {most / 2**20:.1f} MiB of disk.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=1000)
    parser.add_argument("--limit", type=int, default=64, help="MiB of disk")
    parser.add_argument("--layer", type=int, default=3)
    parser.add_argument("--features", type=int, default=2 * WIDTH)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as options.store:
        run(options)


if __name__ == "__main__":
    main()
