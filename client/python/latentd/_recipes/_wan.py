"""Training FLOPs of Wan 2.1."""

import ctypes as c
from collections.abc import Iterable, Mapping
from typing import Any

from latentd._batch import info_of
from latentd._errors import InvalidError
from latentd._ffi import _arguments, _library, _structs
from latentd._tensors import _cuda

_Lengths = tuple[list[int], int]
"""Each sample's tokens, and their sum with padding or 0."""


def _listed(name: str, values: Any) -> _Lengths:
    return [
        _arguments.integer(f"each of {name}", v) for v in _arguments.one_or_several(name, values)
    ], 0


def _of_batch(
    batch: Mapping[str, Any], video: str | None, text: Any
) -> tuple[_Lengths, _Lengths, dict[str, int]]:
    lengths, patched = info_of(batch, "lengths"), info_of(batch, "grid_sizes")

    def choose(name: str, given: Any, candidates: list[str]) -> str:
        if given is None and len(candidates) == 1:
            return candidates[0]
        if not isinstance(given, str) or given not in lengths:
            raise InvalidError(f"`{name}` must name one of the batch's sequences, {list(lengths)}")
        return given

    def tokens(field: str) -> _Lengths:
        offsets = _cuda.on_host(info_of(batch, "cu_seqlens_padded")[field])
        return _cuda.on_host(lengths[field]).tolist(), int(offsets[-1])

    video = choose("video", video, list(patched))
    widths = {"token_width": batch[video].shape[-1]}
    if isinstance(text, int):
        return tokens(video), _listed("text", text), widths
    text = choose("text", text, [field for field in lengths if field not in (video, *patched)])
    return tokens(video), tokens(text), widths | {"text_width": batch[text].shape[-1]}


def wan_flops(
    pack: Mapping[str, Any] | Iterable[int] | int,
    model: str | None = None,
    *,
    video: str | None = None,
    text: str | Iterable[int] | int | None = None,
    hidden: int | None = None,
    ffn: int | None = None,
    layers: int | None = None,
    token_width: int | None = None,
    text_width: int | None = None,
) -> int:
    """The forward and backward FLOPs of one pack, over all its context ranks.

    Args:
        pack: A batch from a loader with a `patch`, or each sample's video tokens.
        model: "wan2.1-1.3b" or "wan2.1-14b". The sizes below replace its own.
        video: The batch's field of video tokens, if several are patched.
        text: Its field of text, if that is not its only other sequence; or the text tokens of each
            sample, which without a batch are 512.
        hidden, ffn, layers: The model's sizes.
        token_width, text_width: By default the batch's, or else 64 and 4,096.
    """
    widths: dict[str, int] = {}
    if isinstance(pack, Mapping):
        videos, texts, widths = _of_batch(pack, video, text)
    else:
        videos, texts = _listed("pack", pack), _listed("text", 512 if text is None else text)
    count = len(videos[0])
    each_text = texts[0] * count if len(texts[0]) == 1 else texts[0]
    if len(each_text) != count:
        raise InvalidError(f"there are {len(each_text)} text lengths for {count} samples")
    given = {"hidden": hidden, "ffn": ffn, "layers": layers}
    given |= {"token_width": token_width, "text_width": text_width}
    sizes = {k: _arguments.count(k, v, 2**32 - 1) or widths.get(k, 0) for k, v in given.items()}
    name = None if model is None else _arguments.text("model", model)
    flops = c.c_uint64()
    _library.call(
        _library.lib.latentd_wan_flops,
        c.byref(_structs.WanModel(struct_size=c.sizeof(_structs.WanModel), name=name, **sizes)),
        count,
        _arguments.array(c.c_uint64, videos[0]),
        videos[1],
        _arguments.array(c.c_uint64, each_text),
        texts[1],
        c.byref(flops),
    )
    return flops.value
