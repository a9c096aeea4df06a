#include "daemon/dataset/policy.h"

#include <stdlib.h>
#include <string.h>

#define GRANT_WORDS (sizeof(struct grant) / sizeof(uint32_t))

static int get_rules(struct txn *txn, void *context, struct error *err) {
    struct rules *rules = context;
    Record__Policy *record;
    TRY(txn_get(txn, TABLE_INFO, POLICY_KEY, &record__policy__descriptor, &record, err));
    if (!record)
        return CODE_OK;
    rules->quota_bytes = record->quota_bytes;
    rules->grant_count = min_u64(record->n_grants / GRANT_WORDS, MAX_GRANTS);
    if (rules->grant_count)
        memcpy(rules->grants, record->grants, rules->grant_count * sizeof(struct grant));
    record_free(record);
    return CODE_OK;
}

static int put_rules(struct txn *txn, void *context, struct error *err) {
    struct rules *rules = context;
    Record__Policy record = RECORD__POLICY__INIT;
    record.quota_bytes = rules->quota_bytes;
    record.n_grants = rules->grant_count * GRANT_WORDS;
    record.grants = (uint32_t *)rules->grants;
    if (!rules->grant_count && !rules->quota_bytes)
        return txn_delete(txn, TABLE_INFO, POLICY_KEY, err);
    return txn_put(txn, TABLE_INFO, POLICY_KEY, &record.base, err);
}

int policy_load(struct dataset *dataset, struct error *err) {
    if (!(dataset->policy = calloc(1, sizeof *dataset->policy)))
        return FAIL_MEMORY(err);
    pthread_mutex_init(&dataset->policy->lock, NULL);
    int code = index_read(dataset->index, get_rules, &dataset->policy->rules, err);
    dataset->tables.quota_bytes = dataset->policy->rules.quota_bytes;
    return code == CODE_DAMAGED ? CODE_OK : code;
}

void policy_free(struct policy *policy) {
    if (policy)
        pthread_mutex_destroy(&policy->lock);
    free(policy);
}

static bool covers(const struct grant *grant, const struct identity *identity) {
    for (size_t i = 0; grant->kind == GRANT_GROUP && i < identity->group_count; i++)
        if (identity->groups[i] == grant->id)
            return true;
    return grant->kind == GRANT_EVERYONE ||
           (grant->kind == GRANT_USER && grant->id == identity->uid);
}

enum right rules_right(const struct rules *rules, uint32_t owner, const struct identity *identity) {
    if (identity->is_admin || identity->uid == owner)
        return RIGHT_OWN;
    uint32_t right = RIGHT_NONE;
    for (size_t i = 0; i < rules->grant_count; i++) {
        const struct grant *grant = &rules->grants[i];
        if (grant->right > right && grant->right <= RIGHT_WRITE && covers(grant, identity))
            right = grant->right;
    }
    return right;
}

enum right policy_right(const struct dataset *dataset, const struct identity *identity) {
    pthread_mutex_lock(&dataset->policy->lock);
    enum right right = rules_right(&dataset->policy->rules, dataset->record->creator_uid, identity);
    pthread_mutex_unlock(&dataset->policy->lock);
    return right;
}

void policy_rules(const struct dataset *dataset, struct rules *rules) {
    pthread_mutex_lock(&dataset->policy->lock);
    *rules = dataset->policy->rules;
    pthread_mutex_unlock(&dataset->policy->lock);
}

int policy_copy(struct txn *txn, const struct dataset *from, struct error *err) {
    struct rules rules;
    policy_rules(from, &rules);
    return put_rules(txn, &rules, err);
}

static int apply(struct rules *rules, struct grant grant, struct error *err) {
    if (grant.kind > GRANT_EVERYONE || grant.right > RIGHT_WRITE)
        return FAIL(err, CODE_INVALID,
                    "a grant is of no right, of reading, or of writing, and to "
                    "a user, a group or everyone");
    grant.id = grant.kind == GRANT_EVERYONE ? 0 : grant.id;
    size_t kept = 0;
    for (size_t i = 0; i < rules->grant_count; i++)
        if (rules->grants[i].kind != grant.kind || rules->grants[i].id != grant.id)
            rules->grants[kept++] = rules->grants[i];
    if (grant.right != RIGHT_NONE && kept == MAX_GRANTS)
        return FAIL(err, CODE_INVALID,
                    "a dataset is shared with at most %d users and groups; put them in a group",
                    MAX_GRANTS);
    if (grant.right != RIGHT_NONE)
        rules->grants[kept++] = grant;
    rules->grant_count = kept;
    return CODE_OK;
}

static int change_locked(struct dataset *dataset, const struct grant *grants, size_t count,
                         const uint64_t *quota, struct error *err) {
    struct rules rules;
    TRY(dataset_check_not_frozen(dataset, err));
    policy_rules(dataset, &rules);
    for (size_t i = 0; i < count; i++)
        TRY(apply(&rules, grants[i], err));
    rules.quota_bytes = quota ? *quota : rules.quota_bytes;
    TRY(index_write(dataset->index, put_rules, &rules, err));
    pthread_mutex_lock(&dataset->policy->lock);
    dataset->policy->rules = rules;
    dataset->tables.quota_bytes = rules.quota_bytes;
    dataset->policy->disk_estimate = 0;
    pthread_mutex_unlock(&dataset->policy->lock);
    return CODE_OK;
}

static int change(struct dataset *dataset, const struct grant *grants, size_t count,
                  const uint64_t *quota, struct error *err) {
    pthread_mutex_lock(&dataset->write_lock);
    int code = change_locked(dataset, grants, count, quota, err);
    pthread_mutex_unlock(&dataset->write_lock);
    return code;
}

int policy_grant(struct dataset *dataset, const struct grant *grants, size_t count,
                 struct error *err) {
    return change(dataset, grants, count, NULL, err);
}

int policy_set_quota(struct dataset *dataset, uint64_t bytes, struct error *err) {
    return change(dataset, NULL, 0, &bytes, err);
}
