"""Turns a loader's batches into what Transformers' models take."""

from __future__ import annotations

import inspect
import re
import sys
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from latentd._errors import UsageError
from latentd._loader._loader import Loader

IGNORED = -100
"""The label that counts for nothing."""
_TOKENS = ("input_ids", "inputs_embeds")
_TOKENIZER_PADS = {"input_ids", "attention_mask", "token_type_ids", "special_tokens_mask"}
_MASKS_BY_POSITION = re.compile(
    r"(causal_mask|mask_function)\(([^()]|\([^()]*\))*position_ids=(?!None)"
    r'|mask_kwargs = \{[^}]*"position_ids": (?!None)'
)


@dataclass(frozen=True)
class Parallelism:
    """The sizes of the Trainer's axes other than data parallelism."""

    tensor: int
    context: int
    sequence: int
    """DeepSpeed's Ulysses. Its ranks load different batches, and exchange them."""

    @classmethod
    def of(cls, trainer: Any) -> Parallelism:
        config = getattr(trainer.accelerator, "parallelism_config", None)

        def size(axis: str) -> int:
            if hasattr(trainer, f"get_{axis}_size"):
                return int(getattr(trainer, f"get_{axis}_size")())
            return getattr(config, f"{axis}_size", 1)

        return cls(getattr(trainer.model, "_tp_size", None) or size("tp"), size("cp"), size("sp"))

    @property
    def peers(self) -> int:
        """How many neighbouring ranks get the same batch."""
        return self.tensor * self.context


def _stock_parts(model: Any) -> list[Any]:
    """The models of Transformers' own that a model is made of, outermost first."""
    return [
        module
        for module in model.modules()
        if isinstance(module, transformers.PreTrainedModel) and _home(module) is not None
    ]


def _home(model: Any) -> Any:
    """The module of Transformers that defines a model, or the one that it derives from."""
    names = (kind.__module__ for kind in type(model).__mro__)
    return next((sys.modules[n] for n in names if n.startswith("transformers.models.")), None)


def _what_separates(parts: list[Any]) -> str | None:
    """The argument by which a model's attention keeps a pack's samples apart. Models do not declare
    that, and would mix them without complaint, so this looks at how they make their masks."""
    outer, homes = parts[0], {_home(part) for part in parts}
    if "flash" in outer.config._attn_implementation:
        return "position_ids"
    may_encode = any(hasattr(home, "create_bidirectional_mask") for home in homes)
    if outer.config.is_encoder_decoder or (may_encode and not outer.can_generate()):
        return None
    if any(_MASKS_BY_POSITION.search(inspect.getsource(home)) for home in homes):
        return "position_ids"
    takes_mask = any(
        hasattr(part, "_update_causal_mask") and hasattr(_home(part), "apply_rotary_pos_emb")
        for part in parts
    )
    return "attention_mask" if takes_mask else None


def _is_flattening(collator: Any) -> bool:
    kind = type(collator)
    return kind is transformers.DataCollatorWithFlattening or (
        kind.__module__.startswith("trl.") and kind.__name__ == "DataCollatorForLanguageModeling"
    )


def _first(value: Any, count: int, rows: int) -> Any:
    if isinstance(value, dict):
        return {name: _first(item, count, rows) for name, item in value.items()}
    by_row = isinstance(value, torch.Tensor | list) and len(value) == rows
    return value[:count] if by_row else value


def drop_repeats(batch: Any) -> None:
    """Cuts off the rows that only pad a last batch, unless it has no others."""
    rows = len(batch.sample_ids)
    if 0 < batch.valid < rows:
        vars(batch).update(_first(batch._info(), batch.valid, rows))
        batch.update(_first(batch, batch.valid, rows))


class Collator:
    """Does for a loader's batches what the Trainer's collator does for lists of samples."""

    def __init__(self, trainer: Any, loader: Loader, columns: list[str] | None) -> None:
        """Fields that are not among `columns` are left out."""
        plan, request = loader.plan(), loader._stream.request
        served = list(loader._stream.fields())
        self._fields = [name for name in served if columns is None or name in columns]
        if not self._fields:
            raise UsageError(
                f"the model takes none of the fields {served}; store them under the names of its "
                "arguments, such as input_ids, or pass remove_unused_columns=False"
            )
        self._unused = [name for name in served if name not in self._fields]
        self._tokens = next((name for name in _TOKENS if name in self._fields), None)
        self._packs = plan["kind"] == "packs"
        self._flat = self._packs and not getattr(request, "padded", False)
        self._pad_values = getattr(request, "pad_values", {})
        self._collator = trainer.data_collator
        self._parallelism = Parallelism.of(trainer)

        model = trainer.accelerator.unwrap_model(trainer.model)
        parts = _stock_parts(model)
        self._model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._parameters = inspect.signature(self._model.forward).parameters
        self._config = parts[0].config if parts else None
        self._predicts_next = (
            bool(parts) and parts[0].can_generate() and not parts[0].config.is_encoder_decoder
        )
        # A model of the user's that reads the layout from the batch expects it as it is.
        self._as_it_is = not parts and (loader._output.with_info or loader.mesh.context[1] > 1)
        if parts and loader.mesh.context[1] > 1:
            raise UsageError(
                "this loader cuts sequences for context parallelism, which the Trainer is not set "
                "up for; give it a parallelism_config with cp_size, or make the loader without mesh"
            )
        self._mask_dtype = None
        if self._flat and self._tokens and not self._as_it_is and not self._collates(set()):
            separator = _what_separates(parts) if parts else None
            self._check_padding_free(trainer, separator)
            self._mask_dtype = parts[0].dtype if separator == "attention_mask" else None

    def __call__(self, batch: Any) -> Any:
        lengths = {n: v for n, v in getattr(batch, "lengths", {}).items() if n in self._fields}
        if self._collates(set(lengths)):
            return self._padded_for_context(self._collator(self._samples(batch, lengths)))
        for name in self._unused:
            del batch[name]
        for name in ("label", "label_ids"):
            if name in batch and not self._takes(name, by_name=True):
                batch.setdefault("labels", batch.pop(name))
        if self._tokens is None or self._as_it_is:
            return batch
        for name in ("input_ids", "labels"):
            if name in batch and not batch[name].is_floating_point():
                batch[name] = batch[name].long()
        if (
            self._packs
            and self._predicts_next
            and {"input_ids", "labels"} & set(batch) == {"input_ids"}
        ):
            batch["labels"], lengths["labels"] = batch["input_ids"].clone(), lengths["input_ids"]
        if self._flat:
            self._flatten(batch, lengths)
        else:
            self._mask_padding(batch, lengths)
        return self._padded_for_context(batch)

    def weight(self, batch: Any, inputs: Any) -> Any:
        """What a batch's mean loss counts for: a pack's labels, or else the samples."""
        labels = inputs.get("labels")
        by_token = self._predicts_next or "labels" in getattr(batch, "lengths", ())
        if not (self._packs and by_token and batch.valid) or labels is None:
            return batch.valid
        return (labels[..., 1:] if self._predicts_next else labels).ne(IGNORED).sum().item()

    def _takes(self, name: str, *, by_name: bool = False) -> bool:
        takes_any = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())
        return name in self._parameters or (takes_any and not by_name)

    def _collates(self, sequences: set[str]) -> bool:
        """Whether the Trainer's collator has anything to add to the loader's own layout."""
        collator = self._collator
        if collator is transformers.default_data_collator:
            return False
        if type(collator) is transformers.DefaultDataCollator:
            return False
        if type(collator) is transformers.DataCollatorWithPadding:
            # The Trainer makes this one by itself from a tokenizer, whatever the data.
            can_pad = getattr(collator.tokenizer, "pad_token", None) and "input_ids" in self._fields
            return bool(can_pad) and not self._packs and sequences <= _TOKENIZER_PADS
        return not (self._flat and _is_flattening(collator))

    def _samples(self, batch: Any, lengths: dict[str, Any]) -> list[dict[str, Any]]:
        # These libraries' collators are written for the lists that tokenizers return.
        as_lists = type(self._collator).__module__.startswith(("transformers.", "trl."))
        columns = {}
        for name in self._fields:
            column = batch[name]
            if name in lengths:
                if self._flat:
                    column = column.split(batch.cu_seqlens_padded[name].diff().tolist())
                column = [row[:n] for row, n in zip(column, lengths[name].tolist(), strict=True)]
            listed = as_lists and not batch[name].is_floating_point()
            columns[name] = [row.tolist() if listed and row.ndim < 2 else row for row in column]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _mask_padding(self, batch: Any, lengths: dict[str, Any]) -> None:
        def real(name: str) -> Any:
            places = torch.arange(batch[name].shape[1], device=batch[name].device)
            return places < lengths[name][:, None]

        tokens = self._tokens
        if tokens in lengths and "attention_mask" not in batch and self._takes("attention_mask"):
            batch["attention_mask"] = real(tokens).long()
        # A decoder that classifies finds a sample's last token by the padding token.
        pad_token = getattr(self._config, "pad_token_id", None)
        for name, value in (("input_ids", pad_token), ("labels", IGNORED)):
            unset = name in lengths and name not in self._pad_values and value is not None
            if unset and batch[name].ndim == 2 and not batch[name].is_floating_point():
                batch[name] = batch[name].masked_fill(~real(name), value)
        if self._packs and self._predicts_next and "labels" in batch:
            # Older releases would count the first tokens, which nothing predicts.
            batch["labels"][:, :1] = batch["labels"][batch.valid :] = IGNORED

    def _check_padding_free(self, trainer: Any, separator: str | None) -> None:
        name, is_stock = type(self._model).__name__, self._config is not None
        if self._parallelism.context * self._parallelism.sequence > 1:
            reason = "the Trainer's context parallelism does not keep a pack's samples apart"
        elif trainer.args.n_gpu > 1:
            reason = "DataParallel cannot split a pack over several GPUs, as torchrun's ranks would"
        elif is_stock and "SequenceClassification" in name:
            reason = f"{name} would classify each pack as one sample"
        elif is_stock and not (separator and all(map(self._takes, (separator, "position_ids")))):
            reason = (
                f"in Transformers {transformers.__version__}, {name} would let the samples of a "
                "pack attend to each other"
            )
        else:
            return
        raise UsageError(f"{reason}; make the loader with padded=True")

    def _flatten(self, pack: Any, lengths: dict[str, Any]) -> None:
        """The form of Transformers' DataCollatorWithFlattening: a batch of one long row."""
        tokens = self._tokens
        positions, offsets = pack.position_ids[tokens].long(), pack.cu_seqlens_padded[tokens]
        longest, counted = pack.max_seqlen_padded[tokens], pack.loss_mask[tokens]
        # With a mask of two dimensions, models would take the row for a single sample.
        if "attention_mask" in pack:
            counted = counted & pack.pop("attention_mask").bool()
        for name in ("labels", "shift_labels"):
            if name in lengths and pack[name].shape == counted.shape:
                # A sample's first token must not be predicted from the sample before it.
                shifted = (
                    name == "labels" and "TokenClassification" not in type(self._model).__name__
                )
                kept = counted & (positions > 0) if shifted else counted
                if not pack[name].is_floating_point():
                    pack[name] = pack[name].masked_fill(~kept, IGNORED)
        pack.update({name: pack[name][None] for name in lengths if name in pack})

        added = {
            "position_ids": positions[None],
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": longest,
            "max_length_k": longest,
        }
        if getattr(self._config, "use_cache", False):
            added["use_cache"] = False  # With a cache, models do not look for packed samples.
        layers = set(getattr(self._config, "layer_types", None) or ())
        recurrent = layers - {"full_attention", "sliding_attention"}
        if recurrent or getattr(self._collator, "return_seq_idx", False):
            added["seq_idx"] = torch.repeat_interleave(offsets.diff())[None]
        if self._mask_dtype is not None:
            added["attention_mask"] = self._block_mask(offsets, longest)
        pack.update({name: value for name, value in added.items() if self._takes(name)})

    def _block_mask(self, offsets: Any, longest: int) -> Any:
        """Added to the attention scores, it lets a token see only its own sample's past."""
        window = getattr(self._config, "sliding_window", None) or longest
        if longest > window:
            raise UsageError(
                f"a sample has {longest} tokens, and with packs this Transformers would ignore the "
                f"model's sliding window of {window}; upgrade it, or pass padded=True to the loader"
            )
        sample = torch.repeat_interleave(offsets.diff())
        hidden = ~(sample[:, None] == sample).tril()
        assert self._mask_dtype is not None
        return (hidden.to(self._mask_dtype) * torch.finfo(self._mask_dtype).min)[None, None]

    def _padded_for_context(self, inputs: Any) -> Any:
        """The Trainer cuts each sequence into two equal chunks for each context rank."""
        if self._parallelism.context == 1 or "input_ids" not in inputs:
            return inputs
        shape = inputs["input_ids"].shape
        missing = -shape[1] % (2 * self._parallelism.context)
        for name, value in list(inputs.items()):
            if getattr(value, "shape", None) == shape:
                filler = IGNORED if name.endswith("labels") else 0
                inputs[name] = torch.nn.functional.pad(value, (0, missing), value=filler)
        return inputs
