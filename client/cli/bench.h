/* `bench` takes one rank's batches as fast as they come. The daemon's threads do the same work for
 * one rank as for many, so that rate is the node's. */
#pragma once

#include "client/cli/command_line.h"

command_runner run_bench;
report_printer render_bench;
