/* Short uses of the client library that between them make every kind of request. The fault sweep
 * and the fuzz targets play them, so a new feature needs only a new act to get both. */
#pragma once

#include "tests/support/c/stage.h"

/* All that an act opens, so that it may return at any failure. */
struct scene {
    const char *name; /* Of its dataset. */
    latentd_client *client;
    latentd_dataset *dataset, *view, *mixture, *join;
    latentd_writer *writer;
    latentd_fill *fill;
    latentd_fetcher *fetcher;
    latentd_stream *stream;
    void *result; /* The library's last. */
    uint64_t sum; /* Of all the data that it was given. */
    latentd_error err;
};

/* Played again after a failure, an act gives the sum that it would have given. */
struct act {
    const char *title, *dataset;
    latentd_status (*play)(struct scene *scene);
    bool streams; /* So it matters whether data comes from the page cache. */
};

extern const struct act acts[];
extern const size_t act_count;

/* Writes the acts' datasets, saves them with stage_save(), and removes them. */
void acts_prepare(void);
extern const char *const act_datasets[6];

/* The act's dataset must be in the store. Only `sum` and `err` are left of the scene. */
latentd_status act_play(const struct act *act, struct scene *scene);

/* The parts of the acts that read streams. */
latentd_status scene_open_rows(struct scene *scene);
latentd_status scene_open_samples(struct scene *scene);
latentd_status scene_open_packs(struct scene *scene);
latentd_status scene_open_patches(struct scene *scene);
latentd_status scene_open_follower(struct scene *scene);
void scene_add_batch(struct scene *scene, const latentd_batch *batch);
void scene_close(struct scene *scene);
