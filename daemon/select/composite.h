/* What mixtures and joins have in common: a snapshot that is made of others, and a block source
 * that numbers their segments in turn. All who ask for the same composite share it, and so their
 * streams share windows. */
#pragma once

#include "daemon/snapshot/snapshot.h"

struct composite;

/* It holds a reference to each. All zeros is none. */
struct part {
    struct dataset *dataset;
    struct snapshot *snapshot;
    struct composite *composite; /* If it is a join, whose left side `dataset` then is. */
    uint64_t weight;
    uint32_t first_segment; /* The composite sets it. */
};

void part_release(struct part *part);

/* A stored or remote dataset that a composite reads, however deep its joins nest. */
struct leaf {
    struct dataset *dataset;
    uint32_t first_segment;
};

struct composite_kind {
    const char *what; /* As a task's. */
    /* Sets `snapshot`, even on failure, once the parts' segments are numbered. */
    int (*make)(struct composite *composite, struct error *err);
    void (*destroy)(struct composite *composite); /* What that has added. */
    /* It stays for a while after its last user, for the next request to find. */
    bool lingers;
};

/* Comes first in the struct that implements it. */
struct composite {
    struct block_source blocks;
    const struct composite_kind *kind;
    struct part *parts;
    size_t count;
    struct hash digest;
    struct hash alias; /* For composite_find(). */

    struct snapshot *snapshot;
    struct leaf *leaves;
    size_t leaf_count;
    uint32_t segments;

    /* The rest is this module's. */
    uint16_t *owners; /* For each segment, its leaf. */
    struct hash recipe;
    struct composite *next;
    unsigned references;
    uint64_t released_at;
};

/* `fresh` is from calloc(), and has its members up to `alias`. This takes it over, with its parts,
 * even on failure. */
int composite_acquire(struct composite *fresh, struct composite **out, struct error *err);
/* The newest with this alias, or NULL. Its datasets may have been replaced since. */
struct composite *composite_find(struct hash alias);
void composite_release(struct composite *composite);

/* Adds to the streams of each dataset but the first, which its session counts. */
void composite_count_streams(const struct composite *composite, int change);

/* Between these, none lingers, and so none keeps a dataset in use. Threads may overlap in them. */
void composites_forbid_lingering(void);
void composites_allow_lingering(void);
void composites_drop_lingering(void); /* Both at once. */

/* For composite.c: lists the leaves, and numbers their segments. */
int composite_blocks_init(struct composite *composite, struct error *err);
