/* `doctor`: checks the node as a daemon that started here would find it. It needs no daemon. */
#pragma once

#include "client/cli/command_line.h"

command_runner run_doctor;
report_printer render_doctor;
