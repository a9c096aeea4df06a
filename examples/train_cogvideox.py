"""Trains diffusers' CogVideoX transformer on cached latents, in the usual Accelerate loop.

    python train_cogvideox.py --store cache --output run
    python train_cogvideox.py --store cache --output run --resume run/checkpoint-5
    accelerate launch --num_processes 2 train_cogvideox.py --store cache --output run

The VAE and the transformer are the real classes, tiny and with seeded weights. The clips and their
prompts' embeddings are generated. A resumed run goes on exactly as the first one did.
"""

import argparse
import math
import zlib
from pathlib import Path

import torch
from accelerate import Accelerator
from diffusers import AutoencoderKLCogVideoX, CogVideoXDPMScheduler, CogVideoXTransformer3DModel

import latentd

SIZES = [(9, 32, 32), (9, 32, 48)]
"""Frames, height and width. Each size is a bucket of its own."""
VAE = {
    "block_out_channels": [8, 8, 16, 16],
    "latent_channels": 4,
    "layers_per_block": 1,
    "norm_num_groups": 2,
    "scaling_factor": 0.7,
}
TRANSFORMER = {
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "num_layers": 2,
    "in_channels": 4,
    "out_channels": 4,
    "time_embed_dim": 16,
    "text_embed_dim": 3,
    "max_text_seq_length": 3,
    "sample_frames": 9,
    "sample_height": 4,
    "sample_width": 4,
}


def read_clip(index: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A drifting wave of colour, and its speeds, which stand for the embedding of a prompt."""
    axes = torch.meshgrid(*(torch.linspace(0, 1, n) for n in SIZES[index % 2]), indexing="ij")
    speeds = torch.rand(3, 3, generator=torch.Generator().manual_seed(index))
    return torch.einsum("ca,afhw->cfhw", 12 * speeds, torch.stack(axes)).sin(), speeds


def cache_latents(cache: latentd.Cache, clips: int) -> latentd.Dataset:
    torch.manual_seed(0)
    vae = AutoencoderKLCogVideoX(**VAE).eval()

    @torch.inference_mode()
    def encode(indices: list[int]) -> list[dict[str, torch.Tensor]]:
        return [
            {"moments": vae.encode(clip[None]).latent_dist.parameters[0], "prompt": prompt}
            for clip, prompt in map(read_clip, indices)
        ]

    return cache.fill("cogvideox", range(clips), encode, fingerprint={"vae": VAE, "seed": 0})


def losses_of(
    model: torch.nn.Module, scheduler: CogVideoXDPMScheduler, batch: latentd.SampleBatch
) -> torch.Tensor:
    """Each clip's loss. Its noise depends on its key and the epoch, and not on its rank."""
    latents = latentd.sample_posterior(batch, "moments", scale=VAE["scaling_factor"], dim=0)
    latents = latents.transpose(1, 2)  # The transformer takes the frames before the channels.
    seeds = [zlib.crc32(f"{batch.epoch} {key}".encode()) for key in batch.sample_keys]
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    noise = torch.stack([torch.randn(latents.shape[1:], generator=each) for each in generators])
    times = torch.tensor([seed % scheduler.config.num_train_timesteps for seed in seeds])
    noise, times = noise.to(latents), times.to(latents.device)
    noisy = scheduler.add_noise(latents, noise, times)
    velocity = model(noisy, batch["prompt"], times, return_dict=False)[0]
    return (velocity - scheduler.get_velocity(latents, noise, times)).square().flatten(1).mean(1)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--store", help="by default, the daemon at $LATENTD_SOCKET")
    parser.add_argument("--output", type=Path, required=True, help="the folder for checkpoints")
    parser.add_argument("--resume", help="a checkpoint, named checkpoint-STEP")
    parser.add_argument("--clips", type=int, default=25, help="the first 5 are for validation")
    parser.add_argument("--global-batch-size", type=int, default=2)
    parser.add_argument("--accumulation-steps", type=int, default=4)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpointing-steps", type=int, default=5)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    accelerator = Accelerator(gradient_accumulation_steps=options.accumulation_steps)
    dataset = cache_latents(latentd.connect(store=options.store), options.clips)
    keys, size = dataset.keys(), options.global_batch_size
    training = dataset.samples(global_batch_size=size, keys=keys[5:])
    held_out = dataset.samples(
        global_batch_size=size, keys=keys[:5], shuffle=False, drop_last=False
    )

    torch.manual_seed(1)
    model = CogVideoXTransformer3DModel(**TRANSFORMER)
    scheduler = CogVideoXDPMScheduler(prediction_type="v_prediction")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    model, optimizer, training, held_out = accelerator.prepare(model, optimizer, training, held_out)

    steps_per_epoch, step = math.ceil(len(training) / options.accumulation_steps), 0
    if options.resume:
        accelerator.load_state(options.resume)  # That includes the loaders' positions.
        step = int(options.resume.rpartition("-")[2])
    for epoch in range(step // steps_per_epoch, math.ceil(options.steps / steps_per_epoch)):
        model.train()
        for batch in training:
            with accelerator.accumulate(model):
                loss = losses_of(model, scheduler, batch).mean()
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                step += 1
                accelerator.print(
                    f"step {step} loss {accelerator.reduce(loss.detach(), 'mean'):.6f}"
                )
                if step % options.checkpointing_steps == 0:
                    accelerator.save_state(options.output / f"checkpoint-{step}")
            if step >= options.steps:
                break

        model.eval()
        held_out.set_epoch(0)  # Every validation draws the same noise.
        with torch.no_grad():
            losses = torch.cat(
                [accelerator.gather_for_metrics(losses_of(model, scheduler, b)) for b in held_out]
            )
        accelerator.print(f"epoch {epoch} validation of {len(losses)} clips {losses.mean():.6f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
