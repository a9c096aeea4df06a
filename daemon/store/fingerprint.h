/* Fingerprints are JSON objects that say what made a dataset. */
#pragma once

#include "daemon/store/dataset.h"

int fingerprint_check(const char *text, struct error *err);
/* Fails with the entries that differ. An empty text states nothing, and matches any. */
int fingerprint_match(const struct dataset *dataset, const char *text, struct error *err);
