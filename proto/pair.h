/* The partners that a join's `on` gives. On the wire and on disk they are an array of these. */
#pragma once

#include <stdint.h>

#define NO_SAMPLE UINT32_MAX

/* Samples are numbered in key order. Pairs are sorted by `left`, and then by `right`. */
struct pair {
    uint32_t left;
    uint32_t right; /* NO_SAMPLE if the right side lacks the key. */
    uint32_t odds;  /* At least 1. */
};

/* As latentd_missing. */
enum missing { MISSING_ERROR, MISSING_DROP, MISSING_EMPTY };
