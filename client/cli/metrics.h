/* `metrics`: the status report as families of samples, and those in Prometheus's text format. */
#pragma once

#include "client/cli/command_line.h"

command_runner run_metrics;
report_printer render_metrics;
