/* `plan` opens the loader that the options describe, and reports on it. */
#pragma once

#include "client/cli/command_line.h"

command_runner run_plan;
report_printer render_plan;

/* The first data rank's stream of the dataset `call->name`, as the options describe it. */
int open_loader(latentd_client *client, struct invocation *call, latentd_stream **stream,
                struct error *err);
