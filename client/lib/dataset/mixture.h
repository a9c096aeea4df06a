/* A mixture's part in saved states and plans. The JSON is NULL when out of memory. */
#pragma once

#include "proto/wire.pb-c.h"

#include <jansson.h>
#include <stdbool.h>

json_t *mixture_weights_json(const Wire__Mixture *mixture);
json_t *mixture_digests_json(const Wire__Mixture *mixture);
/* Takes the text of the last. False if it does not fit. */
bool mixture_set_digests(Wire__Mixture *mixture, const char *text);
/* `served` is the daemon's count for each dataset, or NULL to take the shares of the weights. */
json_t *mixture_plan_json(const Wire__Mixture *mixture, const Wire__Stream *plan,
                          const json_t *served);
