"""Trains a crosscoder on layers of distilgpt2 that may have been cached in separate runs.

    python train_crosscoder.py --store cache --layers 2 --steps 0
    python train_crosscoder.py --store cache --layers 2 4

The second command caches only layer 4. Each layer is a dataset, and their join serves both as one
tensor of [rows, layers, 768]. The text is Python's own manual.
"""

import argparse
import functools
import itertools
import textwrap
from pydoc_data.topics import topics

import torch
from torch import nn

import latentd

MODEL = "distilbert/distilgpt2"


class Crosscoder(nn.Module):
    """One set of sparse features, which reads from and writes to every layer."""

    def __init__(self, values: int, features: int, active: int) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(values, features), nn.Linear(features, values)
        self.decoder.weight.data = self.encoder.weight.data.T.clone()
        self.active = active

    def forward(self, layers: torch.Tensor) -> torch.Tensor:
        scores = self.encoder(layers.flatten(1))
        top = scores.topk(self.active)
        features = torch.zeros_like(scores).scatter(1, top.indices, top.values.relu())
        return self.decoder(features).view_as(layers)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--store", help="by default, the daemon at $LATENTD_SOCKET")
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--passages", type=int, default=200)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    texts = textwrap.wrap(" ".join(" ".join(topics.values()).split()), 480)[: options.passages]
    cache = latentd.connect(store=options.store)
    layers = [
        cache.capture(f"layer{layer}", MODEL, texts, layers=layer, context=128)
        for layer in options.layers
    ]
    print("versions", *(each.version for each in layers))
    dataset = functools.reduce(latentd.Dataset.join, layers)  # It checks that the tokens agree.

    # A sample's first token has a huge norm, and deeper layers have larger ones.
    chosen = {"combine": {"x": [f"layer_{layer}" for layer in options.layers]}, "skip_first": 1}
    stats = dataset.stats("x", **chosen)
    mean, scale = stats.mean.float(), (768**0.5 / stats.mean_norm).float()[:, None]
    loader = dataset.rows(256, fields=["x"], dtype=torch.float32, **chosen)

    torch.manual_seed(0)
    model = Crosscoder(mean.numel(), features=1024, active=32)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    batches = (batch for epoch in itertools.count() for batch in loader)
    for step, batch in enumerate(itertools.islice(batches, options.steps), 1):
        target = (batch["x"] - mean) * scale
        unexplained = (model(target) - target).square().mean((0, 2)) / target.square().mean((0, 2))
        optimizer.zero_grad()
        unexplained.sum().backward()
        optimizer.step()
        if step == 1 or step % 20 == 0:
            print(f"step {step} unexplained", *(f"{share:.3f}" for share in unexplained.tolist()))


if __name__ == "__main__":
    main()
