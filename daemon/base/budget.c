#include "daemon/base/budget.h"

bool budget_take(struct budget *budget, uint64_t bytes) {
    uint64_t used = budget->used;
    do {
        if (bytes > budget_own_free(budget, used))
            return false;
    } while (!atomic_compare_exchange_weak(&budget->used, &used, used + bytes));
    return true;
}

/* The user's comes last, because it may be freed as soon as it is empty. */
static void give_back(struct budget *budget, uint64_t bytes) {
    if (budget->parent)
        budget->parent->used -= bytes;
    budget->used -= bytes;
}

static bool try_charge(struct budget *budget, uint64_t bytes, struct receipt *receipt) {
    if (!budget_take(budget, bytes))
        return false;
    if (budget->parent && !budget_take(budget->parent, bytes)) {
        budget->used -= bytes;
        return false;
    }
    *receipt = (struct receipt){budget, bytes};
    return true;
}

bool budget_adjust(struct budget *budget, uint64_t bytes, struct receipt *receipt) {
    struct receipt more;
    if (bytes > receipt->bytes && !try_charge(budget, bytes - receipt->bytes, &more))
        return false;
    if (bytes < receipt->bytes)
        give_back(budget, receipt->bytes - bytes);
    *receipt = (struct receipt){budget, bytes};
    return true;
}

void budget_refund(struct receipt *receipt) {
    if (receipt->bytes)
        give_back(receipt->budget, receipt->bytes);
    *receipt = (struct receipt){0};
}

int budget_refuse_quota(const struct budget *budget, const char *purpose, uint64_t bytes,
                        uint64_t free_bytes, const char *remedy, struct error *err) {
    return FAIL(err, CODE_BUDGET,
                "%s needs %s, but %s of this user's memory quota of %s is free; %s, or else close "
                "other loaders and writers, or have the daemon's user-memory raised",
                purpose, phrase_size(bytes).text, phrase_size(free_bytes).text,
                phrase_size(budget->quota).text, remedy);
}

int budget_charge(struct budget *budget, uint64_t bytes, const char *purpose,
                  struct receipt *receipt, struct error *err) {
    if (try_charge(budget, bytes, receipt))
        return CODE_OK;
    if (budget->relieve)
        budget->relieve(budget->context, bytes);
    if (try_charge(budget, bytes, receipt))
        return CODE_OK;
    uint64_t own = budget_own_free(budget, budget->used);
    if (budget_most(budget) < budget->limit && bytes > own)
        return budget_refuse_quota(budget, purpose, bytes, own, "ask for less", err);
    return FAIL(err, CODE_BUDGET,
                "%s needs %s, but %s of the daemon's %s memory budget is free; ask for less, close "
                "other loaders and writers, or start latentd with a larger --memory",
                purpose, phrase_size(bytes).text, phrase_size(budget_free(budget)).text,
                phrase_size(budget->limit).text);
}
