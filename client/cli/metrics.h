/* `metrics`: the status report as families of samples, and those in Prometheus's text format. */
#pragma once

#include "client/cli/report.h"

command_runner run_metrics;
report_printer render_metrics;
