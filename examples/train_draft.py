"""Trains an EAGLE-3-style draft head for SmolLM2-135M-Instruct, on packs of its hidden states.

    torchrun --nproc-per-node 2 train_draft.py --store cache --output run --steps 100
    torchrun --nproc-per-node 2 train_draft.py --store cache --output run --steps 200

The second command goes on from the first. A head learns best from the model's own answers, so the
first run has the model write some. With --data, it takes your conversations instead.

The head sees three layers at a token and the next token's embedding, and drafts the token after
that. It is trained one token ahead, without EAGLE-3's unrolling of further ones.
"""

import argparse
import itertools
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import nn

import latentd

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = [2, 15, 27]
DRAFT_VOCABULARY = 4096
QUESTIONS = ["What is {}?", "Why does {} matter?", "Give me a tip about {}.", "Describe {}."]
TOPICS = """rain music bread sleep chess gravity money history tea running poetry memory soil light
    trade coffee language fire salt gardening friendship electricity painting recycling swimming
    geometry reading travel cooking medicine weather software architecture democracy photography
    farming evolution banking theatre geology yoga cycling astronomy writing humour ethics
    chemistry dance"""


def write_answers(model: nn.Module, path: Path, count: int, length: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    questions = [form.format(topic) for topic in TOPICS.split() for form in QUESTIONS][:count]
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    written = model.generate(**prompts, max_new_tokens=length, do_sample=False)
    answers = tokenizer.batch_decode(
        written[:, prompts.input_ids.shape[1] :], skip_special_tokens=True
    )
    rows = [
        {"messages": [*chat, {"role": "assistant", "content": answer}]}
        for chat, answer in zip(chats, answers, strict=True)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


class Head(nn.Module):
    def __init__(self, output: torch.Tensor) -> None:
        super().__init__()
        width = output.shape[1]
        self.fuse, self.mix = nn.Linear(len(LAYERS) * width, width), nn.Linear(2 * width, width)
        self.block = nn.TransformerEncoderLayer(width, 9, 2 * width, 0.0, norm_first=True)
        self.norm = nn.RMSNorm(width)
        self.register_buffer("output", output, persistent=False)

    def forward(
        self, layers: torch.Tensor, embedded: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        def normed(rows: torch.Tensor) -> torch.Tensor:
            return nn.functional.rms_norm(rows, rows.shape[-1:])

        rows = self.mix(torch.cat([self.fuse(normed(layers).flatten(1)), normed(embedded)], 1))
        back = torch.arange(len(rows))[:, None] - torch.arange(len(rows))
        hidden = (back < 0) | (back > positions[:, None])  # Later tokens, and other conversations.
        return self.norm(self.block(rows, hidden)) @ self.output.T


def draft(
    head: nn.Module, embedding: torch.Tensor, pack: latentd.Pack
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each token of the answers, the head's scores and the model's own last hidden state."""
    scores = head(pack["layers"], embedding[pack["tokens"].roll(-1)], pack.position_ids["tokens"])
    # An answer's token at t + 2 is drafted at t. No conversation starts with an answer.
    wanted = pack["loss_mask"].roll(-2) & pack.loss_mask["tokens"]
    return scores[wanted], pack["last_hidden_state"].roll(-1, 0)[wanted]


@torch.no_grad()
def acceptance(
    head: nn.Module, model: nn.Module, vocabulary: torch.Tensor, loader: latentd.Loader
) -> float:
    """In greedy decoding, the model accepts a drafted token if it would have chosen that itself."""
    accepted = []
    for pack in loader:
        scores, last = draft(head, model.get_input_embeddings().weight, pack)
        accepted.append(vocabulary[scores.argmax(1)] == model.lm_head(last).argmax(1))
    return 100 * torch.cat(accepted).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--store", help="by default, the daemon at $LATENTD_SOCKET")
    parser.add_argument("--output", type=Path, default="draft", help="for the checkpoint")
    parser.add_argument("--data", type=Path, help="conversations, as JSON lines or Parquet")
    parser.add_argument("--conversations", type=int, default=192, help="to write, without --data")
    parser.add_argument("--answer-tokens", type=int, default=48)
    parser.add_argument("--max-tokens", type=int, default=1024, help="in a pack")
    parser.add_argument("--steps", type=int, default=100, help="stop after this step")
    options = parser.parse_args()
    rank = int(os.environ.get("RANK", 0))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.requires_grad_(False)
    data, checkpoint = options.data or options.output / "answers.jsonl", options.output / "head.pt"
    options.output.mkdir(parents=True, exist_ok=True)
    if rank == 0 and not options.data and not data.exists():
        write_answers(model, data, options.conversations, options.answer_tokens)
    if dist.is_initialized():
        dist.barrier()

    dataset = latentd.connect(store=options.store).capture(
        "draft",
        model,
        data,
        layers=[*LAYERS, "last"],
        context=options.max_tokens,
        stored_dtype=torch.bfloat16,
    )
    held_out, training = dataset.split(0.15)
    packing = {"by": "tokens", "dtype": torch.float32, "drop_last": False}
    packing["combine"] = {"layers": [f"layer_{layer}" for layer in LAYERS]}
    loader = training.packs(options.max_tokens, packs_per_step=2, mask="loss_mask", **packing)
    validation = held_out.packs(options.max_tokens, mesh=latentd.Mesh(), **packing)

    # As in EAGLE-3, the head drafts only the commonest tokens.
    tokens = torch.cat([training.read(key, fields=["tokens"])["tokens"] for key in training])
    distinct, counts = tokens.unique(return_counts=True)
    vocabulary = distinct[counts.argsort(descending=True, stable=True)[:DRAFT_VOCABULARY]]
    torch.manual_seed(0)
    head = Head(model.lm_head.weight[vocabulary])
    optimizer = torch.optim.AdamW(head.parameters(), lr=1e-3)
    parts = {"head": head, "optimizer": optimizer, "loader": loader}
    for name, state in (torch.load(checkpoint) if checkpoint.exists() else {}).items():
        parts[name].load_state_dict(state)

    def report(text: str) -> None:
        if rank == 0:
            print(text, flush=True)

    report(
        f"the model accepts {acceptance(head, model, vocabulary, validation):.1f}% of the drafts"
    )
    trained = nn.parallel.DistributedDataParallel(head) if dist.is_initialized() else head
    step = (loader.epoch * len(loader) + loader.step) // loader.accumulation_steps
    packs = (pack for epoch in itertools.count() for pack in loader)
    for pack in itertools.islice(packs, max(0, options.steps - step) * loader.accumulation_steps):
        scores, last = draft(trained, model.get_input_embeddings().weight, pack)
        loss = nn.functional.cross_entropy(
            scores, (last @ head.output.T).softmax(1), reduction="sum"
        )
        (loss * loader.mesh.data[1] / pack.global_mask_sum).backward()  # Gradients are averaged.
        if pack.ends_step:
            optimizer.step()
            optimizer.zero_grad()
            report(f"step {(step := step + 1)} loss {loss.item() / max(len(scores), 1):.3f}")
    report(
        f"the model accepts {acceptance(head, model, vocabulary, validation):.1f}% of the drafts"
    )
    if rank == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
