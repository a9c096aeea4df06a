"""Makes samples of token ids from text, conversations or ids."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from latentd._capture.documents import Document
from latentd._errors import InvalidError

Ids = np.ndarray[Any, np.dtype[np.int32]]

_TEXTS_AT_ONCE = 256
_ROLES = {"human": "user", "gpt": "assistant"}
_DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>")
"""A chat model's end-of-sequence token ends a turn, and it has kept one of these for documents."""


class Tokens(NamedTuple):
    ids: Ids
    loss_mask: Any
    share: float | None


def kind_of(value: Any) -> str:
    if isinstance(value, str):
        return "text"
    is_chat = isinstance(value, list | tuple) and isinstance(value[0], Mapping)
    return "a conversation" if is_chat else "token ids"


def _messages(document: Document) -> list[dict[str, Any]]:
    """ShareGPT's names become those of Transformers."""
    messages = []
    for turn in document.value:
        role = turn.get("role", turn.get("from")) if isinstance(turn, Mapping) else None
        if not isinstance(role, str) or not turn.keys() & {"content", "value", "tool_calls"}:
            raise InvalidError(
                f"{document.place} has the turn {reprlib.repr(turn)}; each needs 'role' and "
                "'content', or 'from' and 'value'"
            )
        content = turn.get("content", turn.get("value")) or ""
        given = {name: value for name, value in turn.items() if value is not None}
        messages.append(given | {"role": _ROLES.get(role, role), "content": content})
    return messages


class Tokenizing:
    def __init__(self, tokenizer: Any, context: int, vocabulary: int | None) -> None:
        self._tokenizer, self._context, self._vocabulary = tokenizer, context, vocabulary
        self.truncated = 0
        """How many documents were longer than the context."""

    def samples(
        self, documents: Iterator[Document], kind: str, *, concatenate: bool, is_causal: bool
    ) -> Iterator[Tokens]:
        documents = (self._of_kind(document, kind) for document in documents)
        if kind == "text":
            before, after = self._special_tokens()
            if not concatenate:
                return self._each_alone(self._texts(documents), before, after)
            # An encoder has its special tokens around each context, and a decoder each document.
            start, end = (before, []) if is_causal else ([], after)
            between = self._document_end() if is_causal or not after else after
            return self._contexts(self._texts(documents), start, between, before, end)
        each = map(self._ids if kind == "token ids" else self._conversation, documents)
        return (
            self._contexts(each, [], [], [], []) if concatenate else self._each_alone(each, [], [])
        )

    @staticmethod
    def _of_kind(document: Document, kind: str) -> Document:
        if kind_of(document.value) != kind:
            raise InvalidError(
                f"{document.place} is {reprlib.repr(document.value)}, but the first was {kind}"
            )
        return document

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """Those that the tokenizer puts before a text, and after it."""
        plain, whole = (self._tokenizer("a", add_special_tokens=s).input_ids for s in (False, True))
        start = whole.index(plain[0])
        return whole[:start], whole[start + len(plain) :]

    def _document_end(self) -> list[int]:
        added = self._tokenizer.get_added_vocab()
        ends = [added[token] for token in _DOCUMENT_ENDS if token in added]
        return [end for end in [*ends, self._tokenizer.eos_token_id] if end is not None][:1]

    def _texts(self, documents: Iterator[Document]) -> Iterator[Tokens]:
        while some := list(itertools.islice(documents, _TEXTS_AT_ONCE)):
            texts = [each.value.encode(errors="replace").decode() for each in some]
            encoded = self._tokenizer(
                texts, add_special_tokens=False, return_attention_mask=False, verbose=False
            )
            for document, ids in zip(some, encoded.input_ids, strict=True):
                if ids:
                    yield Tokens(np.array(ids, np.int32), None, document.share)

    def _ids(self, document: Document) -> Tokens:
        ids, limit = np.asarray(document.value), self._vocabulary or 2**31
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise InvalidError(
                f"{document.place} is {reprlib.repr(document.value)}, which is neither text, a "
                "conversation, token ids nor a batch"
            )
        if len(wrong := ids[(ids < 0) | (ids >= limit)]):
            raise InvalidError(
                f"{document.place} has the token {wrong[0]}, and the model's are 0 to {limit - 1}; "
                "it may be from another tokenizer"
            )
        mask = None if document.loss_mask is None else np.asarray(document.loss_mask, bool)
        if mask is not None and mask.shape != ids.shape:
            raise InvalidError(
                f"{document.place} has {len(ids)} tokens and a loss_mask of {mask.size}"
            )
        return Tokens(ids.astype(np.int32), mask, document.share)

    def _render(self, messages: list[dict[str, Any]], place: str, *, prompt: bool = False) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=prompt
                )
            )
        except Exception as error:
            raise InvalidError(f"the model's chat template refuses {place}: {error}") from error

    def _conversation(self, document: Document) -> Tokens:
        """An assistant's turn runs from the end of its prompt through the token that ends it."""
        messages, place = _messages(document), document.place
        text = self._render(messages, place)
        encoded = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids, (starts, ends) = (
            np.array(encoded.input_ids, np.int32),
            np.array(encoded.offset_mapping).T,
        )
        mask = np.zeros(len(ids), bool)
        for turn in range(1, len(messages)):
            if messages[turn]["role"] != "assistant":
                continue
            prompt = self._render(messages[:turn], place, prompt=True)
            if not text.startswith(prompt):
                raise InvalidError(
                    f"the chat template writes the start of {place} differently once turn {turn} "
                    "follows, so that turn cannot be found; pass rows of input_ids and loss_mask"
                )
            answer, through = ends > len(prompt), self._render(messages[: turn + 1], place).rstrip()
            if text.startswith(through):
                mask |= answer & (starts < len(through))
            else:  # Some templates keep the reasoning of only the last turn.
                special = answer & np.isin(ids, self._tokenizer.all_special_ids)
                mask |= answer & (np.cumsum(special) - special == 0)
        return Tokens(ids, mask, document.share)

    def _room(self, before: list[int], after: list[int]) -> int:
        if (room := self._context - len(before) - len(after)) < 1:
            raise InvalidError(f"a context of {self._context} has room only for special tokens")
        return room

    def _each_alone(
        self, documents: Iterator[Tokens], before: list[int], after: list[int]
    ) -> Iterator[Tokens]:
        room = self._room(before, after)
        for ids, mask, share in documents:
            self.truncated += len(ids) > room
            yield Tokens(
                _joined(before, ids[:room], after), None if mask is None else mask[:room], share
            )

    def _contexts(
        self,
        documents: Iterator[Tokens],
        start: list[int],
        between: list[int],
        before: list[int],
        after: list[int],
    ) -> Iterator[Tokens]:
        """`start` and `between` go around each document, and the other two around each context."""
        room, rest = self._room(before, after), np.zeros(0, np.int32)
        for ids, mask, share in documents:
            if mask is not None:
                raise InvalidError("documents that have a loss mask are not concatenated")
            rest = _joined(rest, start if len(rest) else [], ids, between)
            while len(rest) >= room:
                yield Tokens(_joined(before, rest[:room], after), None, share)
                rest = rest[room:]
                if start and rest[: len(start)].tolist() == start:
                    rest = rest[len(start) :]


def _joined(*parts: Any) -> Ids:
    return np.concatenate([np.asarray(part, np.int32) for part in parts])
