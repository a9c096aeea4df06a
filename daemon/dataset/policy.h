/* Who may use a dataset besides its creator, and how much disk it may take. The index keeps it. */
#pragma once

#include "daemon/dataset/dataset.h"

#define POLICY_KEY ((struct key){(const uint8_t *)"policy", 6}) /* In TABLE_INFO. */

/* Each includes those before it. The first three are as latentd_right. */
enum right { RIGHT_NONE, RIGHT_READ, RIGHT_WRITE, RIGHT_OWN };

/* As in wire.proto. */
enum { GRANT_USER, GRANT_GROUP, GRANT_EVERYONE };

struct grant {
    uint32_t kind, id, right;
};

struct rules {
    uint64_t quota_bytes; /* 0 for none. */
    size_t grant_count;
    struct grant grants[MAX_GRANTS];
};

struct policy {
    pthread_mutex_t lock; /* Guards the rest. Never held while waiting for the disk. */
    struct rules rules;
    uint64_t disk_estimate; /* What it takes, with the puts admitted since; 0 if that is unknown. */
};

/* Who is asking. */
struct identity {
    uint32_t uid;
    uint32_t *groups;
    size_t group_count;
    bool is_admin; /* Root, or the daemon's own user. */
};

/* A damaged record counts as none, which leaves the dataset to its creator. */
int policy_load(struct dataset *dataset, struct error *err);
void policy_free(struct policy *policy);

enum right rules_right(const struct rules *rules, uint32_t owner, const struct identity *identity);
enum right policy_right(const struct dataset *dataset, const struct identity *identity);
void policy_rules(const struct dataset *dataset, struct rules *rules);

/* These are durable on return, and fail with CODE_BUSY while the dataset is frozen. */
int policy_grant(struct dataset *dataset, const struct grant *grants, size_t count,
                 struct error *err);
int policy_set_quota(struct dataset *dataset, uint64_t bytes, struct error *err);

/* Gives the index of `txn` the same policy as `from`. */
int policy_copy(struct txn *txn, const struct dataset *from, struct error *err);
