"""Fine-tunes distilgpt2 on packs of Python's own manual, without any padding.

    python pack_text.py --store cache

Each step also computes its loss one paragraph at a time, to show that packing changes nothing.
"""

import argparse
import itertools
from pydoc_data.topics import topics

import torch
import transformers
from torch.nn.functional import cross_entropy

import latentd

MODEL = "distilbert/distilgpt2"


def cache_tokens(cache: latentd.Cache, count: int, longest: int) -> latentd.Dataset:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    paragraphs = [" ".join(text.split()) for text in "\n\n".join(topics.values()).split("\n\n")]
    texts = [text for text in paragraphs if len(text) > 40][:count]

    def encode(keys: list[int]) -> list[dict[str, torch.Tensor]]:
        samples = []
        for ids in tokenizer(
            [texts[key] for key in keys], truncation=True, max_length=longest
        ).input_ids:
            # A paragraph's first token is not predicted, least of all from the paragraph before.
            samples.append({"tokens": torch.tensor(ids), "predicted": torch.arange(len(ids)) > 0})
        return samples

    fingerprint = {"tokenizer": MODEL, "longest": longest}
    return cache.fill(
        "manual", range(len(texts)), encode, fingerprint=fingerprint, stamps=texts, batch_size=64
    )


def packed_loss(model: torch.nn.Module, pack: latentd.Pack) -> torch.Tensor:
    """This pack's share of the mean over all predicted tokens of its step."""
    offsets, longest = pack.cu_seqlens["tokens"], pack.max_seqlen["tokens"]
    # Flash attention takes the offsets; the other kinds find the paragraphs from the position ids.
    logits = model(
        input_ids=pack["tokens"][None],
        position_ids=pack.position_ids["tokens"][None],
        cu_seq_lens_q=offsets,
        cu_seq_lens_k=offsets,
        max_length_q=longest,
        max_length_k=longest,
        use_cache=False,
    ).logits[0]
    losses = cross_entropy(logits[:-1], pack["tokens"][1:], reduction="none")
    return losses[pack["predicted"][1:]].sum() / pack.global_mask_sum


@torch.no_grad()
def unpacked_loss(model: torch.nn.Module, dataset: latentd.Dataset, keys: list[int]) -> float:
    paragraphs = [dataset[key]["tokens"] for key in keys]
    losses = [
        cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        for ids in paragraphs
    ]
    return torch.cat(losses).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--store", help="by default, the daemon at $LATENTD_SOCKET")
    parser.add_argument("--paragraphs", type=int, default=1000)
    parser.add_argument("--effective-batch-size", type=int, default=16, help="paragraphs in a step")
    parser.add_argument("--max-tokens", type=int, default=512, help="the most in one forward pass")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    dataset = cache_tokens(
        latentd.connect(store=options.store), options.paragraphs, options.max_tokens
    )
    loader = dataset.packs(
        options.max_tokens, effective_batch_size=options.effective_batch_size, mask="predicted"
    )
    print(
        f"{len(dataset)} paragraphs, in steps of {loader.accumulation_steps} packs of "
        f"{loader.max_tokens} tokens that are {loader.plan()['fill']:.1%} full"
    )

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()  # Without dropout.
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    loss, keys = 0.0, []
    for pack in itertools.islice(loader, options.steps * loader.accumulation_steps):
        share = packed_loss(model, pack)
        share.backward()
        loss, keys = loss + share.item(), keys + pack.sample_keys
        if pack.ends_step:
            alone = unpacked_loss(model, dataset, keys)
            print(f"step {pack.global_step} packed {loss:.6f} unpacked {alone:.6f}")
            optimizer.step()
            optimizer.zero_grad()
            loss, keys = 0.0, []


if __name__ == "__main__":
    main()
