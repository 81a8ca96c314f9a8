"""GPU memory through the shipped library, on NVIDIA's own driver."""
import ctypes
import importlib
import itertools
import os
import unittest
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p

from tests.support.program import BUILD, need

SIZE = (64 << 20) + 4096
GPU = 4


class Settings(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("listen", c_char_p), ("transports", c_char_p),
                ("max_bandwidth", c_uint64), ("rest", c_uint32 * 6)]


class GpuMemoryTest(unittest.TestCase):
    def setUp(self):
        need(os.path.exists("/dev/nvidiactl"), "an NVIDIA GPU")
        self.driver = ctypes.CDLL("libcuda.so.1")
        ctypes.CDLL(str(BUILD / "libgpuprov-transfer.so"))
        self.gpt = importlib.import_module("examples.transfer.pipe")
        context = c_void_p()
        self.cuda("cuInit", 0)
        self.cuda("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.cuda("cuCtxSetCurrent", context)
        self.near, self.far = self.engine(b"near", None), self.engine(b"far", b"127.0.0.1")
        add = self.gpt.declare("peer_add", c_void_p, c_void_p, c_char_p, c_char_p, c_char_p, c_int)
        add(self.far, b"near", b"k" * 32, None, 0)
        self.peer = add(self.near, b"far", b"k" * 32, b"127.0.0.1",
                        self.gpt.declare("port", c_int, c_void_p)(self.far))
        self.gpt.peer_wait(self.peer, self.gpt.WAIT_MS)

    def cuda(self, function, *arguments):
        self.assertEqual(self.driver[function](*arguments), 0, function)

    def engine(self, name, listen):
        engine = self.gpt.declare("open", c_void_p, c_void_p)(byref(Settings(name, listen)))
        self.addCleanup(self.gpt.close, engine)
        return engine

    def allocate(self, kind):
        address, size = c_void_p(), c_size_t(SIZE)
        if kind == "host":
            self.cuda("cuMemAllocHost_v2", byref(address), size)
        elif kind == "pool":
            self.cuda("cuMemAllocAsync", byref(address), size, None)
        elif kind == "managed":
            self.cuda("cuMemAllocManaged", byref(address), size, 1)
        else:
            self.cuda("cuMemAlloc_v2", byref(address), size)
        return address

    def fill(self, address):
        data = os.urandom(SIZE)
        self.cuda("cuMemcpy", address, data, c_size_t(SIZE))
        self.cuda("cuCtxSynchronize")
        return data

    def contents(self, address):
        data = ctypes.create_string_buffer(SIZE)
        self.cuda("cuMemcpy", data, address, c_size_t(SIZE))
        return data.raw

    def move(self, op, local, name):
        """Between the local region from its 5th byte and the segment from its 12th."""
        gpt = self.gpt
        batch = gpt.batch_new(self.near, 1)
        gpt.submit(batch, gpt.Request(op, 0, local, 4, gpt.segment_open(self.peer, name, gpt.WAIT_MS),
                                      11, SIZE - 11), 1)
        gpt.wait(batch, gpt.WAIT_MS)
        gpt.batch_free(batch)

    def test_each_kind_of_memory_reaches_each_other_both_ways(self):
        gpt = self.gpt
        for kinds in itertools.product(("host", "device", "pool", "managed"), repeat=2):
            with self.subTest(kinds):
                name, (local, remote) = " ".join(kinds).encode(), map(self.allocate, kinds)
                flags = [0 if kind == "host" else GPU for kind in kinds]
                data = self.fill(local)
                region = gpt.register(self.near, None, local, SIZE, flags[0])
                gpt.register(self.far, name, remote, SIZE, flags[1] | gpt.REMOTE_READ | gpt.REMOTE_WRITE)
                self.move(gpt.WRITE, region, name)
                self.assertTrue(self.contents(remote)[11:] == data[4:-7])
                data = self.fill(remote)
                self.move(gpt.READ, region, name)
                self.assertTrue(self.contents(local)[4:-7] == data[11:])

    def test_what_is_not_gpu_memory_is_refused(self):
        with self.assertRaisesRegex(self.gpt.TransferError, "not GPU memory"):
            self.gpt.register(self.far, b"x", ctypes.create_string_buffer(64), 64, GPU)
        with self.assertRaisesRegex(self.gpt.TransferError, "bytes after the address"):
            self.gpt.register(self.far, b"x", self.allocate("device"), 2 * SIZE, GPU)
