"""libgpuprov-transfer as its users meet it: the examples, in processes of their own."""
import json
import os
import pathlib
import re
import socket
import subprocess
import sys
import tempfile
import unittest

from tests.support.program import BUILD, ROOT

LIBRARY = BUILD.resolve() / "libgpuprov-transfer.so"
PYTHON_PIPE = [sys.executable, "-B", ROOT / "examples/transfer/pipe.py"]


def output(*command, **options):
    return subprocess.check_output(command, text=True, timeout=60, **options)


class LibraryTest(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory(prefix="gpuprov-test-")
        self.addCleanup(scratch.cleanup)
        self.folder = pathlib.Path(scratch.name)
        # A sanitized library needs its runtime loaded first, and Python never frees everything.
        self.env = {"GPUPROV_LINKS": str(self.folder), "LD_LIBRARY_PATH": str(LIBRARY.parent),
                    "LD_PRELOAD": " ".join(re.findall(r"/\S*libasan\S*", output("ldd", LIBRARY))),
                    "ASAN_OPTIONS": "detect_leaks=0"}

    def build_c_pipe(self):
        flags = output("pkg-config", "--cflags", "--libs", LIBRARY.parent / "gpuprov-transfer.pc")
        output("cc", "-Wall", "-Werror", ROOT / "examples/transfer/pipe.c", *flags.split(),
               "-o", self.folder / "pipe")
        return [self.folder / "pipe"]

    def pipe(self, sender, receiver, data, sender_key="a1" * 32, **settings):
        """How the sender ended, and what the receiver put out."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        (self.folder / "in.json").write_text(json.dumps({
            "name": "b", "listen": "127.0.0.1", "port": port, **settings,
            "peers": [{"name": "a", "key": "a1" * 32}]}))
        (self.folder / "out.json").write_text(json.dumps({
            "name": "a", **settings,
            "peers": [{"name": "b", "key": sender_key, "address": "127.0.0.1", "port": port}]}))
        with open(self.folder / "received", "wb") as received, subprocess.Popen(
                [*receiver, "in", "a", "receive"], env=self.env, stdout=received) as receiving:
            try:
                sent = subprocess.run([*sender, "out", "b", "send"], env=self.env, input=data,
                                      stderr=subprocess.PIPE, timeout=60)
                if sent.returncode == 0:
                    self.assertEqual(receiving.wait(60), 0)
            finally:
                receiving.kill()
        return sent, (self.folder / "received").read_bytes()

    def test_c_and_python_pipe_to_each_other_on_each_transport(self):
        c_pipe, data = self.build_c_pipe(), os.urandom((9 << 20) + 1)
        for settings in ({"transports": "shm"}, {"transports": "tcp"},
                         {"transports": "tcp", "plaintext": True, "streams": 3}):
            for ends in (c_pipe, PYTHON_PIPE), (PYTHON_PIPE, c_pipe):
                with self.subTest(settings=settings, sender=ends[0]):
                    sent, received = self.pipe(*ends, data, **settings)
                    self.assertEqual((sent.returncode, sent.stderr), (0, b""))
                    self.assertTrue(received == data)

    def test_the_wrong_key_is_refused(self):
        sent, received = self.pipe(PYTHON_PIPE, PYTHON_PIPE, b"data", sender_key="b2" * 32)
        self.assertEqual((sent.returncode, received), (1, b""))
        self.assertIn(b"both must have the same key", sent.stderr)

    def test_the_library_exports_its_header_and_nothing_else(self):
        header = (ROOT / "transports/transfer/gpuprov_transfer.h").read_text()
        exported = output("nm", "--dynamic", "--defined-only", "--format=just-symbols", LIBRARY)
        self.assertEqual(set(exported.split()), set(re.findall(r"\b(gpt_\w+)\(", header)))
