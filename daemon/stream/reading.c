#include "daemon/stream/reading.h"

#include "daemon/stream/gather.h"
#include "proto/dtype.h"

int reading_copy(const struct reading *reading, struct cast cast, uint64_t first, uint64_t count,
                 uint8_t *out, struct error *err) {
    struct segments *segments = &reading->dataset->segments;
    size_t in_size = dtype_size(cast.from), out_size = dtype_size(cast.to);
    for (uint64_t done = 0; done < count;) {
        struct extent extent =
            column_extent(&reading->manifest->columns[reading->field], reading->sample,
                          (first + done) * in_size, (count - done) * in_size);
        TRY(segments_admit(segments, &extent, CHECK_IF_NEW, err));
        const uint8_t *in = segments_bytes(segments, &extent);
        if (out)
            gather_rows(
                &(struct gather){cast, out + done * out_size, &in, 1, extent.length / in_size});
        done += extent.length / in_size;
    }
    return CODE_OK;
}
