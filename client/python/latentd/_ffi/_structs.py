"""The structs of latentd.h, for ctypes."""

import ctypes as c
from typing import Any


def _members(**types: Any) -> list[tuple[str, Any]]:
    return list(types.items())


class Error(c.Structure):
    _fields_ = _members(status=c.c_int, message=c.c_char * 1020)


class Options(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32,
        timeout_ms=c.c_uint32,
        socket=c.c_char_p,
        store=c.c_char_p,
        daemon=c.c_char_p,
        interrupted=c.c_void_p,
        context=c.c_void_p,
        show_progress=c.c_bool,
        memory=c.c_uint64,
    )


class Grant(c.Structure):
    _fields_ = _members(who=c.c_char_p, right=c.c_uint32)


class RewriteOptions(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32,
        drop_old_versions=c.c_bool,
        memory=c.c_uint64,
        seed=c.c_uint64,
        fields=c.POINTER(c.c_char_p),
        field_count=c.c_size_t,
        on_progress=c.c_void_p,
        context=c.c_void_p,
    )


class Tensor(c.Structure):
    _fields_ = _members(
        name=c.c_char_p,
        dtype=c.c_uint32,
        rank=c.c_uint32,
        shape=c.POINTER(c.c_uint64),
        data=c.c_void_p,
    )


class Key(c.Structure):
    _fields_ = _members(string=c.c_char_p, integer=c.c_int64)


class Keys(c.Structure):
    _fields_ = _members(
        count=c.c_size_t, strings=c.POINTER(c.c_char_p), integers=c.POINTER(c.c_int64)
    )


class Column(c.Structure):
    _fields_ = _members(
        name=c.c_char_p,
        dtype=c.c_uint32,
        rank=c.c_uint32,
        shapes=c.POINTER(c.c_uint64),
        data=c.POINTER(c.c_uint64),
    )


class Encoding(c.Structure):
    _fields_ = _members(
        field=c.c_char_p, bits=c.c_uint32, calibration=c.c_char_p, calibration_size=c.c_size_t
    )


_ENCODED = _members(encodings=c.c_void_p, encoding_count=c.c_size_t, losses=c.c_void_p)


class Samples(c.Structure):
    _fields_ = (
        _members(
            struct_size=c.c_uint32,
            replace=c.c_bool,
            count=c.c_size_t,
            keys=c.POINTER(Keys),
            columns=c.POINTER(Column),
            column_count=c.c_size_t,
            metas=c.POINTER(c.c_char_p),
            masks=c.POINTER(c.c_uint64),
            mask_lengths=c.POINTER(c.c_uint64),
            stamps=c.c_char_p,
        )
        + _ENCODED
    )


class DatasetInfo(c.Structure):
    _fields_ = _members(
        name=c.c_char_p,
        version=c.c_uint64,
        digest=c.c_char_p,
        fingerprint=c.c_char_p,
        samples=c.c_uint64,
        rows=c.c_uint64,
        string_keys=c.c_bool,
        field_count=c.c_size_t,
        fields=c.POINTER(Tensor),
        is_view=c.c_bool,
        size_limit=c.c_uint64,
        encoded_count=c.c_size_t,
        is_join=c.c_bool,
        is_scattered=c.c_bool,
    )


class JoinOptions(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32,
        missing=c.c_uint32,
        fields=c.POINTER(c.c_char_p),
        names=c.POINTER(c.c_char_p),
        field_count=c.c_size_t,
        left=c.POINTER(Keys),
        right=c.POINTER(Keys),
        odds=c.POINTER(c.c_double),
    )


class ReadOptions(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32,
        no_payload=c.c_bool,
        encoded=c.c_bool,
        fields=c.POINTER(c.c_char_p),
        field_count=c.c_size_t,
    )


class Sample(c.Structure):
    _fields_ = _members(
        field_count=c.c_size_t,
        fields=c.POINTER(Tensor),
        meta=c.c_char_p,
        hash=c.c_uint8 * 16,
        stamp=c.c_uint8 * 16,
        kept_runs=c.c_size_t,
        kept=c.POINTER(c.c_uint64),
        losses=c.POINTER(c.c_double),
    )


class Ignore(c.Structure):
    _fields_ = _members(field=c.c_char_p, values=c.POINTER(c.c_int64), count=c.c_size_t)


class Combination(c.Structure):
    _fields_ = _members(name=c.c_char_p, fields=c.POINTER(c.c_char_p), field_count=c.c_size_t)


class FieldOptions(c.Structure):
    _fields_ = _members(
        field=c.c_char_p, dtype=c.c_uint32, patch=c.c_uint32 * 3, pad_multiple=c.c_uint32
    )


_START = _members(struct_size=c.c_uint32, dtype=c.c_uint32)
_SIZES = _members(batch_size=c.c_uint64, global_batch_size=c.c_uint64)
_COMMON = _members(
    data_rank=c.c_uint32,
    data_size=c.c_uint32,
    seed=c.c_uint64,
    window=c.c_uint64,
    max_steps=c.c_uint64,
    fields=c.POINTER(c.c_char_p),
    field_count=c.c_size_t,
    keys=c.POINTER(Keys),
)
_ORDER = _members(in_order=c.c_bool, keep_last=c.c_bool)
_SENDING = _members(keep_narrow=c.c_bool, replica_role=c.c_uint32)
_BY_FIELD = _members(
    combine=c.POINTER(Combination),
    combine_count=c.c_size_t,
    by_field=c.POINTER(FieldOptions),
    by_field_count=c.c_size_t,
)


class AttachOptions(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32,
        location=c.c_char_p,
        identity=c.c_char_p,
        fingerprint=c.c_char_p,
        cache_size=c.c_uint64,
    )


class Part(c.Structure):
    _fields_ = (
        _members(
            struct_size=c.c_uint32,
            extents=c.c_uint32,
            number=c.c_uint64,
            ends_version=c.c_bool,
            finishes=c.c_bool,
            field_count=c.c_size_t,
            fields=c.c_void_p,
            objects=c.c_char_p,
            block_bytes=c.c_void_p,
            keys=c.c_void_p,
            hashes=c.c_char_p,
            stamps=c.c_char_p,
            dims=c.c_void_p,
            metas=c.c_void_p,
            kept_runs=c.c_void_p,
            kept=c.c_void_p,
            removed=c.c_void_p,
        )
        + _ENCODED
    )


class Following(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32,
        expiry_ms=c.c_uint32,
        cursor=c.c_char_p,
        keep_steps=c.c_uint64,
        first_sample=c.c_uint64,
    )


class RowsOptions(c.Structure):
    _fields_ = (
        _START
        + _SIZES
        + _COMMON
        + _members(ignore=c.POINTER(Ignore), ignore_count=c.c_size_t)
        + _ORDER
        + _SENDING
        + _members(follow=c.POINTER(Following))
        + _BY_FIELD
        + _members(skip_first=c.c_uint64, block=c.c_uint64)
    )


class PadValue(c.Structure):
    _fields_ = _members(field=c.c_char_p, value=c.c_double)


class Shaping(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32,
        patch=c.c_uint32 * 3,
        context_rank=c.c_uint32,
        context_size=c.c_uint32,
        pad_multiple=c.c_uint32,
        pad_values=c.POINTER(PadValue),
        pad_value_count=c.c_size_t,
    )


class SamplesOptions(c.Structure):
    _fields_ = [
        *_START,
        *_SIZES,
        *_COMMON,
        *_ORDER,
        *_members(pad=c.POINTER(c.c_char_p), pad_count=c.c_size_t, shaping=c.POINTER(Shaping)),
        *_SENDING,
        *_BY_FIELD,
        *_members(batch_size_of=c.c_void_p, global_batch_size_of=c.c_void_p, context=c.c_void_p),
        *_members(block=c.c_uint64),
    ]


class PacksOptions(c.Structure):
    _fields_ = [
        *_START,
        *_members(max_tokens=c.c_uint64, packs_per_step=c.c_uint64),
        *_COMMON,
        *_ORDER,
        *_members(
            padded=c.c_bool,
            skip_oversize=c.c_bool,
            by=c.c_char_p,
            effective_batch_size=c.c_uint64,
            max_samples=c.c_uint64,
            attention_parity=c.c_uint64,
            mask=c.c_char_p,
            stack=c.POINTER(c.c_char_p),
            stack_count=c.c_size_t,
            shaping=c.POINTER(Shaping),
        ),
        *_SENDING,
        *_BY_FIELD,
        *_members(block=c.c_uint64),
    ]


class StreamInfo(c.Structure):
    _fields_ = _members(
        version=c.c_uint64,
        epoch=c.c_uint64,
        step=c.c_uint64,
        steps=c.c_uint64,
        global_batch_size=c.c_uint64,
        eligible=c.c_uint64,
        dropped=c.c_uint64,
        batches=c.c_uint64,
        bytes=c.c_uint64,
        copies=c.c_uint64,
        waited_ns=c.c_uint64,
        reconnections=c.c_uint64,
        batches_per_step=c.c_uint64,
        max_tokens=c.c_uint64,
        skipped=c.c_uint64,
        digest=c.c_char_p,
        batch_bytes=c.c_uint64,
        path=c.c_uint32,
        path_reason=c.c_char_p,
        data_differs=c.c_bool,
        keys_added=c.c_uint64,
        keys_removed=c.c_uint64,
        own_data_epoch=c.c_uint64,
        poor_mixing=c.c_double,
        better_window=c.c_uint64,
        better_block=c.c_uint64,
    )


class LoadOptions(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32, own_data_next_epoch=c.c_bool, any_selection=c.c_bool
    )


class FillOptions(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32,
        patience_ms=c.c_uint32,
        keys=c.POINTER(Keys),
        stamps=c.POINTER(c.c_char_p),
        skip_unwanted=c.c_bool,
        skip_failed=c.c_bool,
    )


class FillInfo(c.Structure):
    _fields_ = _members(
        keys=c.c_uint64,
        done=c.c_uint64,
        missing=c.c_void_p,
        omitted_count=c.c_uint64,
        omitted=c.c_void_p,
    )


class Omission(c.Structure):
    _fields_ = _members(key=Key, message=c.c_char_p)


class MockOptions(c.Structure):
    _fields_ = _START + _members(
        samples=c.c_uint64,
        seed=c.c_uint64,
        width=c.c_uint64,
        tokens=c.c_uint64,
        wan=c.c_bool,
        patch=c.c_uint32 * 3,
        latent=c.c_uint64 * 3,
        packed=c.c_uint64,
        text_tokens=c.c_uint64,
    )


class WanModel(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32,
        hidden=c.c_uint32,
        ffn=c.c_uint32,
        layers=c.c_uint32,
        token_width=c.c_uint32,
        text_width=c.c_uint32,
        name=c.c_char_p,
    )


class CudaOptions(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32,
        device=c.c_int,
        ahead=c.c_uint32,
        peer_timeout_ms=c.c_uint32,
        copy_stream=c.c_void_p,
        buffers=c.c_void_p,
        buffer_count=c.c_size_t,
        buffer_bytes=c.c_uint64,
        allocate=c.c_void_p,
        discard=c.c_void_p,
        context=c.c_void_p,
        communicator=c.c_void_p,
        root=c.c_int,
    )


class WriterOptions(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32,
        fingerprint=c.c_char_p,
        size_limit=c.c_uint64,
        replace_unused_fingerprint=c.c_bool,
    )


class StatsOptions(c.Structure):
    _fields_ = _members(
        struct_size=c.c_uint32,
        field=c.c_char_p,
        ignore=c.POINTER(Ignore),
        ignore_count=c.c_size_t,
        skip_first=c.c_uint64,
    )


class Stats(c.Structure):
    _fields_ = _members(count=c.c_uint64, mean=Tensor, variance=Tensor, mean_norm=c.c_double)
