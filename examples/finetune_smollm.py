"""Fine-tunes SmolLM2-135M on packs of Python's own manual, with Transformers' own Trainer.

    python finetune_smollm.py --store cache

Each step also computes its loss one paragraph at a time, to show that packing changes nothing.
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers

import latentd
import latentd.hf

MODEL = "HuggingFaceTB/SmolLM2-135M"


def cache_tokens(cache: latentd.Cache, count: int, longest: int) -> latentd.Dataset:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    paragraphs = [" ".join(text.split()) for text in "\n\n".join(topics.values()).split("\n\n")]
    texts = [text for text in paragraphs if len(text) > 40][:count]

    def encode(keys: list[int]) -> list[dict[str, torch.Tensor]]:
        encoded = tokenizer([texts[key] for key in keys], truncation=True, max_length=longest)
        return [{"input_ids": torch.tensor(ids)} for ids in encoded.input_ids]

    fingerprint = {"tokenizer": MODEL, "longest": longest}
    return cache.fill(
        "manual-smollm2", range(len(texts)), encode, fingerprint=fingerprint, stamps=texts
    )


class Comparison(transformers.TrainerCallback):
    """Reads the same packs from a second loader, only to learn which paragraphs a step has."""

    def __init__(self, twin: latentd.Loader) -> None:
        self.twin = twin

    def on_epoch_begin(self, args, state, control, **_) -> None:
        self.packs = iter(self.twin)

    @torch.no_grad()
    def on_step_begin(self, args, state, control, model, **_) -> None:
        total = predicted = 0
        for _ in range(self.twin.accumulation_steps):
            pack = next(self.packs)
            for key in pack.sample_keys[: pack.valid]:
                ids = self.twin.dataset[key]["input_ids"][None].to(model.device)
                total += model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1)
                predicted += ids.numel() - 1
        self.unpacked = total / predicted

    def on_log(self, args, state, control, logs, **_) -> None:
        if "loss" in logs:
            print(
                f"step {state.global_step} packed {logs['loss']:.4f} unpacked {self.unpacked:.4f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--store", help="by default, the daemon at $LATENTD_SOCKET")
    parser.add_argument("--output", default="smollm2-manual", help="the Trainer's folder")
    parser.add_argument("--paragraphs", type=int, default=1000)
    parser.add_argument("--longest", type=int, default=256, help="the most tokens of a paragraph")
    parser.add_argument("--effective-batch-size", type=int, default=16, help="paragraphs in a step")
    parser.add_argument("--max-tokens", type=int, default=512, help="the most in one forward pass")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--save", action="store_true", help="write a checkpoint at the end")
    options = parser.parse_args()

    cache = latentd.connect(store=options.store)
    dataset = cache_tokens(cache, options.paragraphs, options.longest)
    loader, twin = (
        dataset.packs(options.max_tokens, effective_batch_size=options.effective_batch_size)
        for _ in range(2)
    )
    print(
        f"{len(dataset)} paragraphs, in steps of {loader.accumulation_steps} packs of "
        f"{loader.max_tokens} tokens that are {loader.plan()['fill']:.1%} full"
    )

    arguments = transformers.TrainingArguments(
        options.output,
        max_steps=options.steps,
        logging_steps=1,
        save_strategy="steps" if options.save else "no",
        report_to=[],
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).float()
    trainer = transformers.Trainer(model, arguments, callbacks=[Comparison(twin)])
    trainer.remove_callback(transformers.PrinterCallback)
    latentd.hf.attach(trainer, loader)
    trainer.train()


if __name__ == "__main__":
    main()
