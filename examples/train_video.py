"""Encodes clips once with a CogVideoX VAE, and trains a small denoiser on their latents.

    python train_video.py --store cache
    torchrun --nproc-per-node 2 train_video.py --store cache

The clips are generated, in several sizes, and the VAE is a small one with seeded weights. Any
number of ranks shares the encoding, and then sees the same global batches with the same noise.
"""

import argparse
import os
import zlib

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


def read_clip(index: int) -> torch.Tensor:
    """A wave of colour that drifts across the frames, as [3, frames, height, width]."""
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
        "clips", list(indices), encode, fingerprint={"vae": VAE, "seed": 0}, batch_size=1
    )


def denoising_loss(model: nn.Module, batch: latentd.SampleBatch) -> torch.Tensor:
    """This rank's share of the mean over the global batch."""
    latents = latentd.sample_posterior(batch, "moments", scale=VAE["scaling_factor"])
    seeds = [zlib.crc32(f"{batch.epoch} {key}".encode()) for key in batch.sample_keys]
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    noise = torch.stack([torch.randn(latents.shape[1:], generator=each) for each in generators])
    errors = (model(0.6 * latents + 0.8 * noise) - noise).square().flatten(1).mean(1)
    return errors[: batch.valid].sum() / batch.global_valid


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--store", help="by default, the daemon at $LATENTD_SOCKET")
    parser.add_argument("--clips", type=int, default=40)
    parser.add_argument("--global-batch-size", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--threads", type=int, default=1, help="the last bits depend on it")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")

    dataset = cache_latents(latentd.connect(store=options.store), options.clips)
    loader = dataset.samples(global_batch_size=options.global_batch_size, drop_last=False)
    rank, ranks = loader.mesh.data
    if rank == 0:
        print(f"digest {dataset.digest} in {loader.plan()['bucket_count']} buckets")

    torch.manual_seed(1)
    channels = VAE["latent_channels"]
    model: nn.Module = nn.Sequential(
        nn.Conv3d(channels, 32, 3, padding=1), nn.SiLU(), nn.Conv3d(32, channels, 3, padding=1)
    )
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for epoch in range(options.epochs):
        for batch in loader:
            loss = denoising_loss(model, batch)
            optimizer.zero_grad()
            (loss * ranks).backward()  # The gradients are averaged over the ranks.
            optimizer.step()
            total = loss.detach()
            if dist.is_initialized():
                dist.all_reduce(total)
            if rank == 0:
                print(f"epoch {epoch} step {batch.step} loss {total.item():.8f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
