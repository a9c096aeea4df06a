/* Other projects' formats, and object stores, are read and written with their own Python
 * libraries. So for `import`, `export`, `copy` and locations, latentctl runs the Python package. */
#pragma once

#include "client/cli/command_line.h"

#include <sys/types.h>

/* Becomes the Python program that imports and exports. Returns only if that cannot be. */
int exec_transfer(const struct invocation *call, struct error *err);

bool is_for_python(const struct invocation *call);

struct python {
    pid_t pid;
    int socket; /* Its standard input and output. */
    json_t *report;
};

/* Runs a command for which is_for_python() holds. For `keys`, `plan` and `bench` the report is the
 * daemon's name for the location, which Python fetches until python_end(). Call that even on
 * failure. */
int python_run(const struct invocation *call, struct python *python, struct error *err);
void python_end(struct python *python);

void render_copied(const json_t *report);
void render_collected(const json_t *report);
