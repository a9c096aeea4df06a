/* What a writer needs of its encoder. */
#pragma once

#include "client/lib/core/public.h"

/* Has it calibrate again where it was given no calibration, as after a first write was refused. */
void encoder_forget(latentd_encoder *encoder);
