#include "tests/support/box_suite.h"

const struct runtime_ops *box_suite_ops = &native_ops;

const struct test tests[] = {
    BOX_TESTS(BOX_TEST_ROW){ 0 },
};
