/*
 * text.h - values as a person reads them. Each function returns a string that the caller frees.
 */
#pragma once

#include "base/base.h"

/* Safe for a terminal: controls other than newline and tab, and invalid UTF-8, become \xNN. */
char *text_printable(const char *text);
/* The largest units that fit exactly, as in 1h30m or 250ms. */
char *text_duration(int64_t duration_ms);
/* UTC, as in 2027-01-02T09:30:00Z. */
char *text_time(int64_t time_ms);
/* Dollars and cents, as in $24.48. */
char *text_money(int64_t microusd);
/* Bits a second, as networks are sold: 9.41Gbit/s. */
char *text_rate(int64_t bytes_per_second);
