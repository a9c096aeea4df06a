/* Wan 2.1's sizes, and the defaults of its usual benchmark. */
#pragma once

#include "latentd.h"
#include "proto/error.h"

#define WAN_CHANNELS 16
#define WAN_TEXT_TOKENS 512
#define WAN_TEXT_WIDTH 4096

/* Fills in either that is all zeros, and counts the tokens of a latent of frames, height, width. */
int wan_tokens(uint64_t latent[3], uint32_t patch[3], uint64_t *tokens, struct error *err);
/* Fills in the sizes that are 0, and checks all. */
int wan_complete(latentd_wan_model *model, struct error *err);
