/* Checks the structure of an LMDB file. LMDB trusts every page, so one changed byte could make it
 * crash, write outside its buffers, or miss a record that is there. This reads the file with
 * pread() and trusts nothing. Values are left to their own checksums. */
#pragma once

#include "proto/error.h"

/* Nothing may write to the file meanwhile. `names` ends in NULL, and has every table that the file
 * may hold. `spared` has a bit for each of them that is not to be read. */
int lmdb_check(int fd, const char *const *names, unsigned spared, struct error *err);
