/* A composite's block source, which passes each read to the dataset that has it. */
#pragma once

#include "daemon/select/composite.h"

/* Lists the leaves, and numbers their segments. */
int composite_blocks_init(struct composite *composite, struct error *err);
