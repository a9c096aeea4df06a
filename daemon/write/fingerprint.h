/* Fingerprints are JSON objects that say what made a dataset. */
#pragma once

#include "daemon/dataset/dataset.h"

int fingerprint_check(const char *text, struct error *err);
/* Fails with the entries that differ. An empty text states nothing, and matches any. */
int fingerprint_match(const struct dataset *dataset, const char *text, struct error *err);
/* The same, but a dataset that has never had a sample and has no writer takes the text instead. */
int fingerprint_replace_unused(struct dataset *dataset, const char *text, struct error *err);
