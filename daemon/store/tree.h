/* Checks the structure of an LMDB file. LMDB trusts every page, so one changed byte could make it
 * crash, write outside its buffers, or miss a record that is there. This reads the file with
 * pread() and trusts nothing. Values are left to their own checksums. */
#pragma once

#include "proto/error.h"

/* Nothing may write to the file meanwhile. `spared`, if not NULL, names tables not to read, and
 * ends in NULL. */
int tree_check(int fd, const char *const *spared, struct error *err);
