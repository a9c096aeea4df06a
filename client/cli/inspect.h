/* `status`, `ls`, `show` and `verify`. */
#pragma once

#include "client/cli/command_line.h"

command_runner run_inspection;
report_printer render_status, render_list, render_locations, render_show, render_verify,
    render_policy;
/* Nothing, if none of a report's fields is encoded. */
void print_encoded_fields(const json_t *fields);
