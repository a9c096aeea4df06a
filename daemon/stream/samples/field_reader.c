#include "daemon/stream/samples/field_reader.h"

#include "daemon/kernels/gather.h"
#include "proto/dtype.h"

int field_reader_copy(const struct field_reader *reader, struct cast cast, uint64_t first,
                      uint64_t count, uint8_t *out, struct error *err) {
    size_t in_size = dtype_size(cast.from), out_size = dtype_size(cast.to);
    for (uint64_t done = 0; done < count;) {
        uint64_t offset = (first + done) * in_size, size = (count - done) * in_size;
        if (!reader->whole && !reader->pieces) {
            struct extent extent = column_extent(&reader->snapshot->columns[reader->field],
                                                 reader->sample, offset, size);
            struct block_source *blocks = reader->snapshot->origin.blocks;
            TRY(blocks->ops->map(blocks, &extent, reader->patience, err));
        }
        struct key in = field_reader_bytes(reader, offset, size);
        if (out)
            gather_rows(
                &(struct gather){cast, out + done * out_size, &in.bytes, 1, in.size / in_size});
        done += in.size / in_size;
    }
    return CODE_OK;
}
