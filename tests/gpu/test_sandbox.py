"""A sandbox's GPUs, on NVIDIA's own driver."""
import os

from tests.support.program import need
from tests.support.sandboxes import AgentTest

# Each of 100 threads adds its number. The driver compiles it, with libraries that it loads by name.
SUM = r'''
import ctypes as c
cuda = c.CDLL("libcuda.so.1")
def call(name, *arguments):
    assert (status := cuda[name](*arguments)) == 0, (name, status)
ptx = b""".version 7.0 .target sm_50 .address_size 64 .visible .entry sum(.param .u64 total) {
    .reg .u64 at; .reg .u32 n; ld.param.u64 at, [total]; mov.u32 n, %tid.x; red.add.u32 [at], n; ret; }"""
context, module, function, total, result = *(c.c_void_p() for _ in range(4)), c.c_uint()
call("cuInit", 0)
call("cuDevicePrimaryCtxRetain", c.byref(context), 0)
call("cuCtxSetCurrent", context)
call("cuModuleLoadData", c.byref(module), ptx)
call("cuModuleGetFunction", c.byref(function), module, b"sum")
call("cuMemAlloc_v2", c.byref(total), c.c_size_t(4))
call("cuMemsetD32_v2", total, 0, c.c_size_t(1))
call("cuLaunchKernel", function, 1, 1, 1, 100, 1, 1, 0, None, (c.c_void_p * 1)(c.addressof(total)), None)
call("cuMemcpyDtoH_v2", c.byref(result), total, c.c_size_t(4))
print(result.value)
'''


class GpuTest(AgentTest):
    def setUp(self):
        need(os.path.exists("/dev/nvidiactl"), "an NVIDIA GPU")
        super().setUp()
        self.put_template(image="host")
        self.total = self.call("GET", "node")["gpus"]["total"]

    def sum(self, id):
        return self.call("POST", f"sandboxes/{id}/exec", {"argv": ["python3", "-c", SUM]})

    def test_a_kernel_runs_only_where_a_gpu_was_given(self):
        self.create("with", settings={"gpus": 1})
        self.create("without")
        listed = self.shell("nvidia-smi -L", "with")
        self.assertEqual(listed["stdout"].count("GPU-"), 1, listed)
        summed = self.sum("with")
        self.assertEqual(summed["stdout"], "4950\n", summed)
        self.assertNotEqual(self.sum("without")["status"], 0)
        self.assertNotIn("nvidia", self.shell("ls /dev", "without")["stdout"])

    def test_a_gpu_has_one_sandbox_at_a_time(self):
        self.create("first", settings={"gpus": self.total})
        self.refused(429, "RESOURCE_EXHAUSTED", "GPU", "POST", "sandboxes",
                     {"template": "box", "settings": {"gpus": 1}})
        self.call("POST", "sandboxes/first/stop", {})
        self.create("second", settings={"gpus": 1, "memory": "2GiB", "pids": 64})
        self.assertEqual(self.sum("second")["stdout"], "4950\n")
