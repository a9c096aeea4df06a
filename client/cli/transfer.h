/* `import` and `export` read and write other projects' formats with those projects' own Python
 * libraries, so latentctl hands over to the Python package. */
#pragma once

#include "client/cli/command_line.h"

/* Becomes the Python program that imports and exports. Returns only if that cannot be. */
int exec_transfer(const struct invocation *call, struct error *err);
