/* `rm`, `rename`, `share`, `quota`, `release`, `compact` and `shuffle`. */
#pragma once

#include "client/cli/command_line.h"

command_runner run_remove, run_rename, run_share, run_quota, run_release, run_rewrite;
report_printer render_removed, render_renamed, render_released, render_compacted;
