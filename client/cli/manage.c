/* `rm`, `share`, `release` and `quota`. */
#include "client/cli/commands.h"
#include "proto/text.h"

#include <string.h>

int run_remove(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    TRY((call->values[OPT_FORCE].given ? latentd_force_remove_dataset : latentd_remove_dataset)(
        client, call->name, (latentd_error *)err));
    return encode_report(json_pack("{ss}", "removed", call->name), json, err);
}

int run_share(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    static const enum option_id by_right[] = {[LATENTD_RIGHT_NONE] = OPT_REVOKE,
                                              [LATENTD_RIGHT_READ] = OPT_READ,
                                              [LATENTD_RIGHT_WRITE] = OPT_WRITE};
    latentd_grant grants[MAX_GRANTS + 1]; /* One too many, for the library to refuse. */
    size_t count = 0;
    for (latentd_right right = 0; right < COUNT_OF(by_right); right++)
        for (char *rest = call->values[by_right[right]].text; rest && count < COUNT_OF(grants);)
            grants[count++] = (latentd_grant){strsep(&rest, ","), right};
    return latentd_share(client, call->name, grants, count, json, (latentd_error *)err);
}

int run_release(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    TRY(latentd_release_cursor(client, call->name, call->new_name, (latentd_error *)err));
    return encode_report(json_pack("{ss ss}", "name", call->name, "released", call->new_name), json,
                         err);
}

int run_quota(latentd_client *client, struct invocation *call, char **json, struct error *err) {
    return latentd_set_quota(client, call->name, call->quota_bytes, json, (latentd_error *)err);
}
