#include "daemon/session/accounts.h"

#include <stdlib.h>

int accounts_enter(struct session *session, struct error *err) {
    struct service *service = session->service;
    struct account *account = service->accounts;
    while (account && account->uid != session->peer.uid)
        account = account->next;
    if (!account) {
        if (!(account = malloc(sizeof *account)))
            return FAIL_MEMORY(err);
        bool has_quota = service->user_memory && !session->identity.is_admin;
        *account =
            (struct account){.budget = {.limit = service->budget.limit,
                                        .relieve = service->budget.relieve,
                                        .context = service->budget.context,
                                        .parent = &service->budget,
                                        .quota = has_quota ? service->user_memory : UINT64_MAX},
                             .next = service->accounts,
                             .uid = session->peer.uid};
        service->accounts = account;
    }
    account->sessions++;
    session->budget = &account->budget;
    return CODE_OK;
}

/* A plan stays charged to the user who first needed it, for as long as anybody's stream has it. So
 * an account may outlast its sessions, and become empty when another user's ends. */
void accounts_leave(struct session *session) {
    if (session->budget)
        ((struct account *)session->budget)->sessions--;
    session->budget = NULL;
    for (struct account **link = &session->service->accounts, *account; (account = *link);) {
        if (account->sessions || account->budget.used) {
            link = &account->next;
            continue;
        }
        *link = account->next;
        free(account);
    }
}
