#include "client/lib/dataset/request_builder.h"

#include <stdlib.h>

void *builder_array(struct request_builder *builder, size_t count, size_t size) {
    void *array = calloc(count + 1, size);
    if (array && buffer_append(&builder->arrays, &array, sizeof array))
        return array;
    free(array);
    builder->out_of_memory = true;
    return NULL;
}

ProtobufCBinaryData *builder_names(struct request_builder *builder, const char *const *names,
                                   size_t count) {
    ProtobufCBinaryData *list = builder_array(builder, count, sizeof *list);
    for (size_t i = 0; list && i < count; i++)
        list[i] = wire_text(names[i]);
    return list;
}

void builder_take_combinations(struct request_builder *builder, const latentd_combination *given,
                               size_t count) {
    Wire__OpenStream *request = &builder->request;
    Wire__OpenStream__Combination *list = builder_array(builder, count, sizeof *list);
    request->n_combine = count;
    request->combine = builder_array(builder, count, sizeof(Wire__OpenStream__Combination *));
    for (size_t i = 0; list && request->combine && i < count; i++) {
        wire__open_stream__combination__init(request->combine[i] = &list[i]);
        list[i].name = wire_text(given[i].name);
        list[i].n_fields = given[i].field_count;
        list[i].fields = builder_names(builder, given[i].fields, given[i].field_count);
    }
}

void builder_take_field_options(struct request_builder *builder, const latentd_field_options *given,
                                size_t count) {
    Wire__OpenStream *request = &builder->request;
    Wire__OpenStream__FieldOptions *list = builder_array(builder, count, sizeof *list);
    request->n_by_field = count;
    request->by_field = builder_array(builder, count, sizeof(Wire__OpenStream__FieldOptions *));
    for (size_t i = 0; list && request->by_field && i < count; i++) {
        const uint32_t *patch = given[i].patch;
        wire__open_stream__field_options__init(request->by_field[i] = &list[i]);
        list[i].field = wire_text(given[i].field);
        list[i].dtype = given[i].dtype;
        list[i].n_patch = patch[0] || patch[1] || patch[2] ? 3 : 0;
        list[i].patch = (uint32_t *)patch;
        list[i].pad_multiple = given[i].pad_multiple;
    }
}

void builder_take_ignores(struct request_builder *builder, const latentd_ignore *given,
                          size_t count) {
    Wire__OpenStream__Rows *rows = builder->request.rows;
    Wire__OpenStream__Ignore *ignores = builder_array(builder, count, sizeof *ignores);
    rows->n_ignore = count;
    rows->ignore = builder_array(builder, count, sizeof(Wire__OpenStream__Ignore *));
    for (size_t i = 0; ignores && rows->ignore && i < count; i++) {
        wire__open_stream__ignore__init(rows->ignore[i] = &ignores[i]);
        ignores[i].field = wire_text(given[i].field);
        ignores[i].n_values = given[i].count;
        ignores[i].values = (int64_t *)given[i].values;
    }
}

void builder_destroy(struct request_builder *builder) {
    for (size_t i = 0; i < BUFFER_COUNT(builder->arrays, void *); i++)
        free(((void **)builder->arrays.data)[i]);
    buffer_free(&builder->arrays);
    buffer_free(&builder->keys);
}
