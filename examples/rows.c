/* Writes a few samples, and streams their rows in shuffled batches.
 *
 *     cc rows.c $(pkg-config --cflags --libs latentd) -o rows && ./rows ./cache */
#include <latentd.h>

#include <stdio.h>
#include <stdlib.h>

enum { SAMPLES = 8, TOKENS = 16, WIDTH = 4 };

static latentd_error error;

static void check(latentd_status status) {
    if (status != LATENTD_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(EXIT_FAILURE);
    }
}

int main(int argc, char **argv) {
    latentd_client *client;
    latentd_options options = {.struct_size = sizeof options,
                               .store = argc > 1 ? argv[1] : "cache"};
    check(latentd_connect(&options, &client, &error));

    latentd_writer *writer;
    check(latentd_writer_open(client, "example", "{\"model\": \"counting\"}", &writer, &error));
    for (int key = 0; key < SAMPLES; key++) {
        float values[TOKENS][WIDTH] = {{0}};
        for (int token = 0; token < TOKENS; token++)
            values[token][0] = (float)(key * TOKENS + token);
        latentd_tensor field = {"resid", LATENTD_F32, 2, (uint64_t[]){TOKENS, WIDTH}, values};
        check(latentd_add(writer, &(latentd_key){.integer = key}, &field, 1, NULL, &error));
    }
    check(latentd_commit(writer, NULL, &error));
    latentd_writer_close(writer);

    latentd_dataset *dataset;
    latentd_stream *stream;
    latentd_rows_options rows = {.struct_size = sizeof rows, .batch_size = 32};
    check(latentd_dataset_open(client, "example", 0, &dataset, &error));
    check(latentd_rows_open(dataset, &rows, &stream, &error));

    latentd_batch *batch;
    latentd_status status;
    double sum = 0;
    while ((status = latentd_next(stream, -1, &batch, &error)) == LATENTD_OK) {
        const float *values = batch->fields[0].data;
        for (uint64_t row = 0; row < batch->rows; row++)
            sum += values[row * WIDTH];
        latentd_batch_release(batch);
    }
    check(status == LATENTD_END ? LATENTD_OK : status);
    printf("%d batches, whose first columns sum to %.0f\n",
           (int)latentd_stream_describe(stream)->batches, sum);

    latentd_stream_close(stream);
    latentd_dataset_close(dataset);
    latentd_disconnect(client);
    return EXIT_SUCCESS;
}
