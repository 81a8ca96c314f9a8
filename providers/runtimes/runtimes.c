#include "providers/runtimes/runtime.h"

const struct runtime_ops *const runtimes[RUNTIME_RUNSC + 2] = {
    [RUNTIME_NATIVE] = &native_ops,
    [RUNTIME_CRUN] = &crun_ops,
    [RUNTIME_RUNC] = &runc_ops,
    [RUNTIME_RUNSC] = &runsc_ops,
};
