/*
 * unit.h - each file in tests/unit is one CUnit program. It lists its tests in `tests`.
 *
 * A test runs in a directory of its own, which is also its HOME, with no credentials in its
 * environment. The program's argument, if any, picks the tests whose names contain it.
 */
#pragma once

#include <CUnit/CUnit.h>

#include "base/base.h"

struct test {
    const char *name;
    void (*run)(void);
};

#define TEST(function) .name = #function, .run = function

/* Ends in a row of zeros. */
extern const struct test tests[];

/* These print both sides when they fail. Strings may be NULL. */
#define ASSERT_INT(actual, expected) unit_assert_int(actual, expected, #actual, __FILE__, __LINE__)
#define ASSERT_TEXT(actual, expected) unit_assert_text(actual, expected, true, __FILE__, __LINE__)
#define ASSERT_CONTAINS(actual, part) unit_assert_text(actual, part, false, __FILE__, __LINE__)

void unit_assert_int(int64_t actual, int64_t expected, const char *what, const char *file,
                     int line);
void unit_assert_text(const char *actual, const char *expected, bool whole, const char *file,
                      int line);

/* The running test's directory. */
const char *unit_directory(void);
