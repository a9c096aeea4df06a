/* Reports on the daemon and its datasets, and repairing, removing, renaming, sharing or limiting
 * one. */
#include "client/lib/core/client.h"
#include "proto/bounds.h"
#include "proto/text.h"

#include <errno.h>
#include <grp.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>

static int inspect(latentd_client *client, Wire__Inspect__Topic topic, const char *name, bool force,
                   char **json, struct error *err) {
    Wire__Inspect request = WIRE__INSPECT__INIT;
    request.topic = topic;
    request.drop_unreadable = force;
    request.name = wire_text(name);
    return client_report(client, &WIRE_REQUEST(INSPECT, inspect, &request), json, err);
}

latentd_status latentd_status_json(latentd_client *client, char **json, latentd_error *error) {
    return inspect(client, WIRE__INSPECT__TOPIC__STATUS, NULL, false, json, internal(error));
}

latentd_status latentd_list_json(latentd_client *client, char **json, latentd_error *error) {
    return inspect(client, WIRE__INSPECT__TOPIC__LIST, NULL, false, json, internal(error));
}

latentd_status latentd_show_json(latentd_client *client, const char *name, char **json,
                                 latentd_error *error) {
    return inspect(client, WIRE__INSPECT__TOPIC__SHOW, name, false, json, internal(error));
}

latentd_status latentd_verify_json(latentd_client *client, const char *name, char **json,
                                   latentd_error *error) {
    return inspect(client, WIRE__INSPECT__TOPIC__VERIFY, name, false, json, internal(error));
}

latentd_status latentd_repair(latentd_client *client, const char *name, char **json,
                              latentd_error *error) {
    return inspect(client, WIRE__INSPECT__TOPIC__REPAIR, name, false, json, internal(error));
}

latentd_status latentd_force_repair(latentd_client *client, const char *name, char **json,
                                    latentd_error *error) {
    return inspect(client, WIRE__INSPECT__TOPIC__REPAIR, name, true, json, internal(error));
}

latentd_status latentd_release_cursor(latentd_client *client, const char *name, const char *cursor,
                                      latentd_error *error) {
    Wire__DeleteCursor request = WIRE__DELETE_CURSOR__INIT;
    request.name = wire_text(name);
    request.cursor = wire_text(cursor);
    return client_call(client, &WIRE_REQUEST(DELETE_CURSOR, delete_cursor, &request),
                       WIRE__REPLY__BODY__NOT_SET, NULL, internal(error));
}

static int remove_dataset(latentd_client *client, const char *name, bool force, struct error *err) {
    Wire__Remove request = WIRE__REMOVE__INIT;
    request.name = wire_text(name);
    request.force = force;
    return client_call(client, &WIRE_REQUEST(REMOVE, remove, &request), WIRE__REPLY__BODY__NOT_SET,
                       NULL, err);
}

latentd_status latentd_remove_dataset(latentd_client *client, const char *name,
                                      latentd_error *error) {
    return remove_dataset(client, name, false, internal(error));
}

latentd_status latentd_force_remove_dataset(latentd_client *client, const char *name,
                                            latentd_error *error) {
    return remove_dataset(client, name, true, internal(error));
}

latentd_status latentd_rename_dataset(latentd_client *client, const char *name,
                                      const char *new_name, latentd_error *error) {
    Wire__Rename request = WIRE__RENAME__INIT;
    request.name = wire_text(name);
    request.new_name = wire_text(new_name);
    return client_call(client, &WIRE_REQUEST(RENAME, rename, &request), WIRE__REPLY__BODY__NOT_SET,
                       NULL, internal(error));
}

#define LARGEST_ENTRY (64 * MIB) /* A group's entry lists all its members. */

/* Names become numbers here, because the daemon may be shut off from the directory that knows them.
 * Gives an errno, which is ENOENT if there is no such name. */
static int look_up(const char *name, bool is_group, uint32_t *id) {
    int cause = ERANGE;
    for (size_t size = 4 * KIB; cause == ERANGE && size <= LARGEST_ENTRY; size *= 4) {
        char *space = malloc(size);
        struct passwd user, *found_user = NULL;
        struct group group, *found_group = NULL;
        cause = !space     ? ENOMEM
                : is_group ? getgrnam_r(name, &group, space, size, &found_group)
                           : getpwnam_r(name, &user, space, size, &found_user);
        free(space);
        if (found_user || found_group)
            *id = found_group ? group.gr_gid : user.pw_uid;
        else if (!cause)
            cause = ENOENT;
    }
    return cause;
}

static int resolve(const latentd_grant *given, Wire__Share__Grant *grant, struct error *err) {
    const char *who = given->who ? given->who : "";
    bool is_group = *who == '@';
    const char *name = who + is_group, *noun = is_group ? "group" : "user";
    wire__share__grant__init(grant);
    grant->right = given->right;
    grant->kind = strcmp(who, "everyone") == 0 ? WIRE__SHARE__GRANT__KIND__EVERYONE
                  : is_group                   ? WIRE__SHARE__GRANT__KIND__GROUP
                                               : WIRE__SHARE__GRANT__KIND__USER;
    if (grant->kind == WIRE__SHARE__GRANT__KIND__EVERYONE)
        return CODE_OK;
    if (*name && !name[strspn(name, "0123456789")]) {
        unsigned long long number = strtoull(name, NULL, 10);
        grant->id = (uint32_t)number;
        return number < UINT32_MAX ? CODE_OK
                                   : FAIL(err, CODE_INVALID, "%s is too large a number for a %s",
                                          quote(name).text, noun);
    }
    if ((errno = look_up(name, is_group, &grant->id)) == ENOENT)
        return FAIL(err, CODE_INVALID,
                    "there is no %s %s; give a user's name or number, @ and a group's, or everyone",
                    noun, quote(name).text);
    return errno ? FAIL_ERRNO(err, "cannot look up %s %s", noun, quote(name).text) : CODE_OK;
}

latentd_status latentd_share(latentd_client *client, const char *name, const latentd_grant *grants,
                             size_t count, char **json, latentd_error *error) {
    Wire__Share__Grant resolved[MAX_GRANTS], *pointers[MAX_GRANTS];
    if (count > MAX_GRANTS)
        return FAIL(internal(error), CODE_INVALID,
                    "there are %zu grants; the limit is %d, so put the users in a group", count,
                    MAX_GRANTS);
    for (size_t i = 0; i < count; i++) {
        pointers[i] = &resolved[i];
        TRY(resolve(&grants[i], &resolved[i], internal(error)));
    }
    Wire__Share request = WIRE__SHARE__INIT;
    request.name = wire_text(name);
    request.n_grants = count;
    request.grants = pointers;
    return client_report(client, &WIRE_REQUEST(SHARE, share, &request), json, internal(error));
}

latentd_status latentd_set_quota(latentd_client *client, const char *name, uint64_t disk_bytes,
                                 char **json, latentd_error *error) {
    Wire__Quota request = WIRE__QUOTA__INIT;
    request.name = wire_text(name);
    request.disk_bytes = disk_bytes;
    return client_report(client, &WIRE_REQUEST(QUOTA, quota, &request), json, internal(error));
}
