/* A dataset's followers, and the named cursors through which they keep samples from being dropped.
 *
 * The index has only each cursor's name. After a restart a cursor holds all that is kept, until its
 * follower is back or it expires; so moving one writes nothing. */
#pragma once

#include "daemon/dataset/dataset.h"

#define MAX_CURSOR_NAME 200
#define MAX_CURSORS 1024
#define MAX_CURSOR_RANKS 4096
#define MAX_EXPIRY_MS 86400000 /* Any reader may have a cursor, and it holds up the producers. */
#define NEEDS_NOTHING UINT64_MAX

struct follower_position {
    uint64_t version; /* The oldest commit that it needs. */
    uint64_t step;    /* Changes when it takes a batch. */
    bool starved;     /* It has taken all that it can be given. */
};

/* Both callbacks come with the retention's lock, from any thread. */
struct follower {
    struct follower_position (*position)(struct follower *follower);
    void (*notify)(struct follower *follower); /* Of a commit, or of being stuck. */
    _Atomic bool stuck; /* It waits for samples that have no room until it moves on. */

    /* The rest is this module's. */
    struct follower *next;
    struct cursor *cursor;
    uint32_t rank;
    uint64_t step, moved_at;
};

/* Each user's names are their own. */
struct cursor_request {
    uint32_t uid;
    struct key name;
    uint32_t rank, ranks, expiry_ms;
};

/* When the dataset is opened, and closed. */
int cursors_load(struct dataset *dataset, struct txn *txn, struct error *err);
void cursors_free(struct dataset *dataset);

/* From here on, nothing is dropped that the follower needs. Detach it even on failure. */
int cursors_attach(struct dataset *dataset, const struct cursor_request *request,
                   struct follower *follower, struct error *err);
/* Say whether its loader was made. One that was refused leaves no new cursor behind. */
void cursors_confirm(struct dataset *dataset, struct follower *follower);
void cursors_withdraw(struct dataset *dataset, struct follower *follower);
void cursors_detach(struct dataset *dataset, struct follower *follower);
/* The follower's rank holds nothing any more, and a cursor that no rank holds is deleted. */
int cursors_release(struct dataset *dataset, struct follower *follower, struct error *err);
/* Deletes the cursors of this name: a user's, or everybody's if `uid` is NULL. Their followers go
 * on, and hold nothing. */
int cursors_delete(struct dataset *dataset, struct key name, const uint32_t *uid,
                   struct error *err);
void cursors_notify(struct dataset *dataset);

struct cursor_report {
    uint32_t uid;
    char name[MAX_CURSOR_NAME + 1];
    uint64_t version; /* The oldest commit that it holds. */
    double expires_in_seconds;
};

/* Appends a report of each cursor that holds anything. False when out of memory. */
bool cursors_report(struct dataset *dataset, struct buffer *reports);

/* These two need the retention's lock. The first gives the oldest commit that is needed, and
 * deletes the cursors that have expired. */
uint64_t cursors_oldest_needed(struct dataset *dataset);
void cursors_tell_stuck(struct dataset *dataset, uint64_t version);
