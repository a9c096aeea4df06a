"""Encodes clips and their captions once, apart, and trains a small denoiser on their join.

    python train_video.py --store cache
    torchrun --nproc-per-node 2 train_video.py --store cache

The clips are generated, in several sizes, and one is corrupt. The CogVideoX VAE and the text
encoder are small ones with seeded weights. Any number of ranks shares the encoding, and then sees
the same global batches with the same noise. Edit a caption in captions.json, and the next run
encodes that text and nothing else.
"""

import argparse
import json
import os
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from diffusers import AutoencoderKLCogVideoX
from torch import nn

import latentd

SIZES = [(9, 32, 32), (9, 32, 48), (17, 48, 32)]
"""Frames, height and width."""
VAE = {
    "block_out_channels": [8, 8, 16, 16],
    "latent_channels": 4,
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "scaling_factor": 0.7,
}
TEXT_WIDTH, CAPTION_DROPOUT, CORRUPT_CLIP = 16, 0.1, 5


def read_clip(index: int) -> torch.Tensor:
    """A wave of colour that drifts across the frames, as [3, frames, height, width]."""
    if index == CORRUPT_CLIP:
        raise OSError("the file ends in the middle of a frame")
    axes = torch.meshgrid(*(torch.linspace(0, 1, n) for n in SIZES[index % 3]), indexing="ij")
    speeds = 12 * torch.rand(3, 3, generator=torch.Generator().manual_seed(index))
    return torch.einsum("ca,afhw->cfhw", speeds, torch.stack(axes)).sin()


def cache_latents(cache: latentd.Cache, clips: int) -> latentd.Dataset:
    torch.manual_seed(0)
    vae = AutoencoderKLCogVideoX(**VAE).eval()
    indices = {f"clip-{index:04}": index for index in range(clips)}

    @torch.inference_mode()
    def encode(keys: list[str]) -> list[tuple[dict[str, torch.Tensor], dict[str, int]]]:
        samples = []
        for key in keys:
            clip = read_clip(indices[key])
            moments = vae.encode(clip[None]).latent_dist.parameters[0]
            samples.append(({"moments": moments}, {"frames": clip.shape[1]}))
            print(f"encoded {key}\n", end="", flush=True)
        return samples

    # For files, use stamps=latentd.stamp_files(paths), so that an edited clip is encoded again.
    return cache.fill(
        "clips", list(indices), encode, fingerprint={"vae": VAE, "seed": 0}, on_error="skip"
    )


def read_captions(path: Path, clips: int) -> dict[str, str]:
    made_up = {f"clip-{index:04}": f"wave {index} drifts by" for index in range(clips)}
    if path.exists():
        return made_up | json.loads(path.read_bytes())
    if not dist.is_initialized():
        path.write_text(json.dumps(made_up, indent=0))
    return made_up


def cache_texts(cache: latentd.Cache, captions: list[str]) -> latentd.Dataset:
    """A caption is its own key, so an edit makes a new sample, and equal ones are stored once."""
    torch.manual_seed(0)
    encoder = nn.Embedding(256, TEXT_WIDTH)

    @torch.inference_mode()
    def encode(texts: list[str]) -> list[dict[str, torch.Tensor]]:
        print("".join(f"encoded the caption {text!r}\n" for text in texts), end="", flush=True)
        return [{"text": encoder(torch.tensor([0, *text.encode()]))} for text in texts]

    return cache.fill("captions", ["", *captions], encode, fingerprint={"width": TEXT_WIDTH})


class Denoiser(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv3d(channels, 32, 3, padding=1)
        self.caption = nn.Linear(TEXT_WIDTH, 32)
        self.last = nn.Conv3d(32, channels, 3, padding=1)

    def forward(self, noisy: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
        hidden = self.first(noisy) + self.caption(text)[..., None, None, None]
        return self.last(nn.functional.silu(hidden))


def denoising_loss(model: nn.Module, batch: latentd.SampleBatch) -> torch.Tensor:
    """This rank's share of the mean over the global batch."""
    latents = latentd.sample_posterior(batch, "moments", scale=VAE["scaling_factor"])
    seeds = [zlib.crc32(f"{batch.epoch} {key}".encode()) for key in batch.sample_keys]
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    noise = torch.stack([torch.randn(latents.shape[1:], generator=each) for each in generators])
    text = batch["text"].sum(1) / batch.lengths["text"][:, None]
    errors = (model(0.6 * latents + 0.8 * noise, text) - noise).square().flatten(1).mean(1)
    return errors[: batch.valid].sum() / batch.global_valid


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--store", help="by default, the daemon at $LATENTD_SOCKET")
    parser.add_argument("--clips", type=int, default=40)
    parser.add_argument("--captions", type=Path, default="captions.json")
    parser.add_argument("--global-batch-size", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--threads", type=int, default=1, help="the last bits depend on it")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")

    cache = latentd.connect(store=options.store)
    clips = cache_latents(cache, options.clips)
    captions = read_captions(options.captions, options.clips)
    dataset = clips.join(
        cache_texts(cache, list(captions.values())),
        on=lambda key, meta: {captions[key]: 1 - CAPTION_DROPOUT, "": CAPTION_DROPOUT},
    )
    loader = dataset.samples(
        global_batch_size=options.global_batch_size, pad=["text"], drop_last=False
    )
    rank, ranks = loader.mesh.data
    if rank == 0:
        for key, error in clips.failed.items():
            print(f"left out {key}: {error}")
        print(f"digest {dataset.digest} in {loader.plan()['bucket_count']} buckets")

    torch.manual_seed(1)
    model: nn.Module = Denoiser(VAE["latent_channels"])
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    dropped = 0
    for epoch in range(options.epochs):
        for batch in loader:
            loss = denoising_loss(model, batch)
            optimizer.zero_grad()
            (loss * ranks).backward()  # The gradients are averaged over the ranks.
            optimizer.step()
            empty = (batch.lengths["text"][: batch.valid] == 1).sum()
            total = torch.stack([loss.detach(), empty])
            if dist.is_initialized():
                dist.all_reduce(total)
            dropped += int(total[1])
            if rank == 0:
                print(f"epoch {epoch} step {batch.step} loss {total[0].item():.8f}")
    if rank == 0:
        print(f"dropped {dropped} captions")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
