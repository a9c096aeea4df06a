/* Each step writes one whole cache line with non-temporal stores, so the batch is neither read from
 * memory first nor left in this core's cache, and prefetches the line that a fixed number of steps
 * later will read, which is usually in the next row. */
#include "daemon/kernels/gather.h"

#ifdef __x86_64__

#include "proto/dtype.h"

#include <cpuid.h>
#include <immintrin.h>
#include <pthread.h>

#define LINE 64
#define SHORTEST_ROW 256
#define PREFETCH_BYTES 2048
#define LONG_ROW 65536 /* The processor's own prefetching does better than ours. */

#define KERNEL __attribute__((target("avx2,f16c")))
#define INLINE static inline __attribute__((always_inline)) KERNEL

INLINE __m256 load_floats(uint32_t dtype, const uint8_t *in) {
    if (dtype == DTYPE_F32)
        return _mm256_loadu_ps((const float *)in);
    __m128i halves = _mm_loadu_si128((const __m128i *)in);
    if (dtype == DTYPE_F16)
        return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

INLINE __m256i round_to_bf16(__m256 values) {
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i biased = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
    __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    return _mm256_blendv_epi8(_mm256_srli_epi32(biased, 16), _mm256_set1_epi32(0x7fc0), nan);
}

INLINE size_t width(uint32_t dtype) {
    return dtype == DTYPE_U8 ? 1 : dtype == DTYPE_F32 ? 4 : 2;
}

/* The 32 bytes of output that start at `in`. */
INLINE __m256i make_vector(struct cast cast, const uint8_t *in) {
    if (cast.from == cast.to)
        return _mm256_loadu_si256((const __m256i *)in);
    __m256 low = load_floats(cast.from, in);
    if (cast.to == DTYPE_F32)
        return _mm256_castps_si256(low);
    __m256 high = load_floats(cast.from, in + 8 * width(cast.from));
    if (cast.to == DTYPE_F16)
        return _mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                                _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
    return _mm256_permute4x64_epi64(_mm256_packus_epi32(round_to_bf16(low), round_to_bf16(high)),
                                    0xd8);
}

INLINE bool has_infinity(uint32_t dtype, __m256i low, __m256i high) {
    __m256i size = _mm256_set1_epi16(0x7fff);
    __m256i largest = _mm256_max_epu16(_mm256_and_si256(low, size), _mm256_and_si256(high, size));
    return _mm256_movemask_epi8(
        _mm256_cmpgt_epi16(largest, _mm256_set1_epi16(dtype == DTYPE_F16 ? 0x7bff : 0x7f7f)));
}

INLINE void stream_lines(struct cast cast, uint8_t *out, const uint8_t *in, const uint8_t *ahead,
                         size_t lines, bool prefetch) {
    const size_t step = LINE / width(cast.to) * width(cast.from);
    for (; lines; lines--, out += LINE, in += step, ahead += step) {
        if (prefetch)
            __builtin_prefetch(ahead);
        if (prefetch && step > LINE)
            __builtin_prefetch(ahead + LINE);
        __m256i low = make_vector(cast, in), high = make_vector(cast, in + step / 2);
        /* The portable code tells an overflow from an infinity that was stored. */
        if (width(cast.to) == 2 && cast.from != cast.to && cast.from != DTYPE_F16 &&
            __builtin_expect(has_infinity(cast.to, low, high), 0))
            convert(cast, (uint16_t[LINE / 2]){0}, in, LINE / 2);
        _mm256_stream_si256((__m256i *)out, low);
        _mm256_stream_si256((__m256i *)out + 1, high);
    }
}

INLINE void stream_rows(struct cast cast, const struct gather *gather, size_t elements) {
    const size_t in_width = width(cast.from), out_width = width(cast.to);
    const size_t per_line = LINE / out_width, in_bytes = elements * in_width;
    /* Short rows look whole rows ahead. Long ones look within themselves until near their end. */
    const size_t rows_ahead = (PREFETCH_BYTES + in_bytes - 1) / in_bytes;
    const size_t lines_ahead = PREFETCH_BYTES / (per_line * in_width);

    for (size_t i = 0; i < gather->count; i++) {
        uint8_t *out = gather->out + i * (elements * out_width + gather->gap);
        const uint8_t *in = gather->rows[i];
        const uint8_t *next = gather->rows[i + rows_ahead < gather->count ? i + rows_ahead : i];
        size_t head = (-(uintptr_t)out % LINE) / out_width;
        size_t lines = (elements - head) / per_line, tail = (elements - head) % per_line;
        size_t early = rows_ahead == 1 && lines > lines_ahead ? lines - lines_ahead : 0;
        size_t middle = head + early * per_line, end = head + lines * per_line;
        if (head)
            convert(cast, out, in, head);
        if (in_bytes >= LONG_ROW)
            stream_lines(cast, out + head * out_width, in + head * in_width, in, early, false);
        else
            stream_lines(cast, out + head * out_width, in + head * in_width,
                         early ? in + head * in_width + PREFETCH_BYTES : in, early, true);
        stream_lines(cast, out + middle * out_width, in + middle * in_width, next, lines - early,
                     true);
        if (tail)
            convert(cast, out + end * out_width, in + end * in_width, tail);
    }
}

#define CASE(source, target)                                                      \
    if (gather->cast.from == (source) && gather->cast.to == (target)) {           \
        stream_rows((struct cast){(source), (target)}, gather, gather->elements); \
        return true;                                                              \
    }

static KERNEL bool dispatch(const struct gather *gather) {
    if (gather->cast.from == gather->cast.to) {
        stream_rows((struct cast){DTYPE_U8, DTYPE_U8}, gather,
                    gather->elements * dtype_size(gather->cast.from));
        return true;
    }
    CASE(DTYPE_BF16, DTYPE_F32)
    CASE(DTYPE_BF16, DTYPE_F16)
    CASE(DTYPE_F16, DTYPE_F32)
    CASE(DTYPE_F16, DTYPE_BF16)
    CASE(DTYPE_F32, DTYPE_F16)
    CASE(DTYPE_F32, DTYPE_BF16)
    return false;
}

static bool supported;

static void detect(void) {
    unsigned eax, ebx, ecx = 0, edx;
    supported = __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
                (ecx & bit_F16C);
}

bool processor_has_avx2(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, detect);
    return supported;
}

bool gather_avx2(const struct gather *gather) {
    return processor_has_avx2() && gather->elements * dtype_size(gather->cast.to) >= SHORTEST_ROW &&
           dispatch(gather);
}

#else

bool gather_avx2(const struct gather *gather) {
    (void)gather;
    return false;
}

#endif
