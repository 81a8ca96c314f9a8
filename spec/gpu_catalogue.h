/*
 * gpu_catalogue.h - one name for each GPU, however a vendor or a driver spells it.
 */
#pragma once

#include "base/base.h"

/*
 * The catalogue's name, with the form if the spelling tells it, as in H100-SXM; or for an unknown
 * GPU the spelling itself. The caller frees it. A memory of 0 is filled in where it is known.
 */
char *gpu_identify(const char *spelling, int64_t *memory_mib);
/* Whether a spelling, which may be NULL, names the model of a struct gpu_request. */
bool gpu_is_model(const char *spelling, const char *model);
/* Whether it comes only with an Arm processor. */
bool gpu_needs_arm(const char *spelling);
