/* Encoded fields. Callers see their rows as uint8 of [rows, bytes], and the daemon knows them by
 * the dtype and shape that they decode to. */
#pragma once

#include "client/lib/core/client.h"
#include "proto/encoding.h"

/* NULL if it is not listed. */
const latentd_encoding *encoded_find(const latentd_encoding *list, size_t count, const char *field);
/* Checks the calibration, and names the field in the error. */
int encoded_parse(const latentd_encoding *given, struct encoding **out, struct error *err);

/* What a put points to once it is marked. All zeros is that of a plain put. */
struct marking {
    struct encoding **encodings; /* For each field, or NULL. */
    size_t field_count;
    uint64_t *dims;
    struct hash id; /* Of all its encodings. */
};

/* Gives the listed fields of a put, which are bytes, their encodings, dtypes and shapes. */
int encoded_mark(Wire__Put *put, const latentd_encoding *list, size_t count, const double *losses,
                 struct marking *marking, struct error *err);
/* For a dataset that is known to have them. */
void encoded_omit_calibrations(Wire__Put *put);
void marking_destroy(struct marking *marking);

/* As latentd_list_encodings(). It also says whether the dataset has any fields yet. */
int encoded_list(latentd_client *client, const char *name, latentd_encoding **list, size_t *count,
                 bool *has_fields, struct error *err);
