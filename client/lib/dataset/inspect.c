/* Reports on the daemon and its datasets, and repairing or removing one. */
#include "client/lib/core/client.h"

static int inspect(latentd_client *client, Wire__Inspect__Topic topic, const char *name,
                   char **json, struct error *err) {
    Wire__Inspect request = WIRE__INSPECT__INIT;
    request.topic = topic;
    request.name = wire_text(name);
    return client_report(client, &WIRE_REQUEST(INSPECT, inspect, &request), json, err);
}

latentd_status latentd_status_json(latentd_client *client, char **json, latentd_error *error) {
    return inspect(client, WIRE__INSPECT__TOPIC__STATUS, NULL, json, internal(error));
}

latentd_status latentd_list_json(latentd_client *client, char **json, latentd_error *error) {
    return inspect(client, WIRE__INSPECT__TOPIC__LIST, NULL, json, internal(error));
}

latentd_status latentd_show_json(latentd_client *client, const char *name, char **json,
                                 latentd_error *error) {
    return inspect(client, WIRE__INSPECT__TOPIC__SHOW, name, json, internal(error));
}

latentd_status latentd_verify_json(latentd_client *client, const char *name, char **json,
                                   latentd_error *error) {
    return inspect(client, WIRE__INSPECT__TOPIC__VERIFY, name, json, internal(error));
}

latentd_status latentd_repair(latentd_client *client, const char *name, char **json,
                              latentd_error *error) {
    return inspect(client, WIRE__INSPECT__TOPIC__REPAIR, name, json, internal(error));
}

latentd_status latentd_force_repair(latentd_client *client, const char *name, char **json,
                                    latentd_error *error) {
    Wire__Inspect request = WIRE__INSPECT__INIT;
    request.topic = WIRE__INSPECT__TOPIC__REPAIR;
    request.name = wire_text(name);
    request.drop_unreadable = true;
    return client_report(client, &WIRE_REQUEST(INSPECT, inspect, &request), json, internal(error));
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
