/* Listing a dataset's keys. */
#pragma once

#include "client/cli/command_line.h"

command_runner run_keys;
report_printer render_keys;
