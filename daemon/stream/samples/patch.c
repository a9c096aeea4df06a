/* A tile is some neighbouring tokens of one row of patches. Its lines are transposed into a buffer
 * that stays in the first-level cache, from where the usual kernel casts and streams it out. So
 * main memory still sees each byte read once and written once. */
#include "daemon/stream/samples/patch.h"

#include "daemon/kernels/gather.h"
#include "daemon/kernels/transpose.h"
#include "daemon/stream/samples/collate.h"
#include "proto/dtype.h"

#include <assert.h>
#include <string.h>

#define TILE_BYTES (16 * KIB)
#define TILE_COLUMNS 1024
#define CURSORS 64

/* The piece that a channel was last read from. */
struct cursor {
    uint64_t start, end;
    const uint8_t *bytes;
};

struct patcher {
    const struct field_reader *reader;
    const uint64_t *dims;
    const uint32_t *patch;
    bool is_encoded;
    uint64_t size, token_bytes, channel_bytes, field_bytes;
    struct cursor cursors[CURSORS];
    uint32_t places[TILE_COLUMNS]; /* Of each column's first channel in the tile, in bytes. */
    _Alignas(64) uint8_t tile[MAX_TOKEN_BYTES];
    _Alignas(float) uint8_t joined[MAX_TOKEN_BYTES];
};

/* Moves the cursor. A line that lies in two pieces is joined in `spare`, and an encoded one decoded
 * there. */
static const uint8_t *seek_line(const struct patcher *patcher, struct cursor *cursor,
                                uint64_t offset, uint64_t size, uint8_t *spare) {
    if (patcher->is_encoded) {
        field_reader_decode(patcher->reader, offset / patcher->size, size / patcher->size, spare);
        return spare;
    }
    for (uint64_t done = 0; done < size;) {
        struct key piece = field_reader_bytes(patcher->reader, offset + done,
                                              patcher->field_bytes - offset - done);
        *cursor = (struct cursor){offset + done, offset + done + piece.size, piece.bytes};
        if (done == 0 && piece.size >= size)
            return piece.bytes;
        memcpy(spare + done, piece.bytes, min_u64(piece.size, size - done));
        done += piece.size;
    }
    return spare;
}

/* `start` is the element of channel 0 at which the line begins. */
static void add_line(struct patcher *patcher, uint64_t start, size_t columns, uint8_t *out) {
    const uint64_t channels = patcher->dims[0], size = patcher->size, bytes = columns * size;
    const uint64_t stride = patcher->channel_bytes,
                   ahead = 2 * patcher->dims[3] * patcher->patch[1] * size;
    const uint8_t *lines[CURSORS];
    for (uint64_t first = 0, offset = start * size; first < channels; first += CURSORS) {
        size_t count = min_u64(channels - first, CURSORS);
        for (size_t i = 0; i < count; i++, offset += stride) {
            struct cursor *cursor = &patcher->cursors[i];
            lines[i] = offset >= cursor->start && offset + bytes <= cursor->end
                           ? cursor->bytes + (offset - cursor->start)
                           : seek_line(patcher, cursor, offset, bytes, patcher->joined + i * bytes);
        }
        transpose(lines, count, columns, size, patcher->places, out + first * size, ahead);
    }
}

/* The element of channel 0 at which a token's patch begins. */
static uint64_t corner_of(const uint64_t *dims, const uint32_t *patch, uint64_t token) {
    uint64_t across = dims[3] / patch[2], down = dims[2] / patch[1], band = token / across;
    return (band / down * patch[0] * dims[2] + band % down * patch[1]) * dims[3] +
           token % across * patch[2];
}

int patch_copy(const struct field_reader *reader, const uint32_t patch[3], struct cast cast,
               uint64_t first, uint64_t count, uint8_t *out, size_t gap, struct error *err) {
    const uint64_t *dims = snapshot_shape(reader->snapshot, reader->field, reader->sample);
    const uint64_t frame = dims[2] * dims[3], across = dims[3] / patch[2], end = first + count;
    const uint64_t low = corner_of(dims, patch, first);
    const uint64_t high = corner_of(dims, patch, end - 1) + (patch[0] - 1) * frame +
                          (patch[1] - 1) * dims[3] + patch[2];
    for (uint64_t channel = 0; channel < dims[0]; channel++)
        TRY(field_reader_admit(reader, channel * dims[1] * frame + low, high - low, err));

    struct patcher patcher;
    const uint64_t width = dims[0] * patch[0] * patch[1] * patch[2];
    patcher.reader = reader;
    patcher.dims = dims;
    patcher.patch = patch;
    patcher.is_encoded = reader->snapshot->schema->fields[reader->field].encoding != NULL;
    patcher.size = dtype_size(cast.from);
    patcher.token_bytes = width * patcher.size;
    patcher.channel_bytes = dims[1] * frame * patcher.size;
    patcher.field_bytes = dims[0] * patcher.channel_bytes;
    memset(patcher.cursors, 0, sizeof patcher.cursors);
    assert(patcher.token_bytes > 0 && patcher.token_bytes <= MAX_TOKEN_BYTES);
    const uint64_t cell = dims[0] * patcher.size, strip = cell * patch[2];
    const uint64_t most = min_u64(min_u64(across, TILE_COLUMNS / patch[2]),
                                  max_u64(TILE_BYTES / patcher.token_bytes, 1));
    for (uint32_t x = 0; x < most * patch[2]; x++)
        patcher.places[x] = (uint32_t)(x / patch[2] * patcher.token_bytes + x % patch[2] * cell);

    for (uint64_t token = first, tokens; token < end; token += tokens) {
        uint64_t corner = corner_of(dims, patch, token);
        const uint8_t *rows[TILE_COLUMNS];
        tokens = min_u64(min_u64(end - token, across - token % across), most);
        for (uint64_t a = 0; a < patch[0]; a++)
            for (uint64_t b = 0; b < patch[1]; b++)
                add_line(&patcher, corner + a * frame + b * dims[3], tokens * patch[2],
                         patcher.tile + (a * patch[1] + b) * strip);
        size_t runs = gap ? tokens : 1;
        for (size_t i = 0; i < runs; i++)
            rows[i] = patcher.tile + i * patcher.token_bytes;
        gather_rows(&(struct gather){cast,
                                     out + (token - first) * (width * dtype_size(cast.to) + gap),
                                     rows, runs, gap ? width : tokens * width, gap});
    }
    return CODE_OK;
}
