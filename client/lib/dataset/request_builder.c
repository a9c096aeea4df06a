#include "client/lib/dataset/request_builder.h"

#include <stdlib.h>

void *draft_array(struct draft *draft, size_t count, size_t size) {
    void *array = calloc(count + 1, size);
    if (array && buffer_append(&draft->arrays, &array, sizeof array))
        return array;
    free(array);
    draft->out_of_memory = true;
    return NULL;
}

ProtobufCBinaryData *draft_names(struct draft *draft, const char *const *names, size_t count) {
    ProtobufCBinaryData *list = draft_array(draft, count, sizeof *list);
    for (size_t i = 0; list && i < count; i++)
        list[i] = wire_text(names[i]);
    return list;
}

void draft_take_ignores(struct draft *draft, const latentd_ignore *given, size_t count) {
    Wire__OpenStream__Rows *rows = draft->request.rows;
    Wire__OpenStream__Ignore *ignores = draft_array(draft, count, sizeof *ignores);
    rows->n_ignore = count;
    rows->ignore = draft_array(draft, count, sizeof(Wire__OpenStream__Ignore *));
    for (size_t i = 0; ignores && rows->ignore && i < count; i++) {
        wire__open_stream__ignore__init(rows->ignore[i] = &ignores[i]);
        ignores[i].field = wire_text(given[i].field);
        ignores[i].n_values = given[i].count;
        ignores[i].values = (int64_t *)given[i].values;
    }
}

void draft_destroy(struct draft *draft) {
    for (size_t i = 0; i < BUFFER_COUNT(draft->arrays, void *); i++)
        free(((void **)draft->arrays.data)[i]);
    buffer_free(&draft->arrays);
    buffer_free(&draft->keys);
}
