/*
 * log.h - lines on standard error. Every line passes through text_printable().
 */
#pragma once

#include "base/base.h"

void log_error(const char *format, ...) G_GNUC_PRINTF(1, 2);
void log_warning(const char *format, ...) G_GNUC_PRINTF(1, 2);
/* Shown when GPUPROV_LOG=debug. The caller leaves secrets out. */
void log_debug(const char *format, ...) G_GNUC_PRINTF(1, 2);
bool log_debugging(void);
