"""Network policy through a real agent, which runs in namespaces that have no route out."""
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import unittest

from tests.support.program import ROOT, need, wait_until
from tests.support.sandboxes import AgentTest

ENCLOSED = "GPUPROV_TEST_ENCLOSED"
ALLOW = {"allow": ["www.example.com:8080"]}
# Not wget, whose blocking read() fails under Debian's runsc.
FETCH = r"printf 'GET / HTTP/1.0\r\n\r\n' | nc {} 8080 | tail -n 1"


class Enclosure(unittest.TestCase):
    runtime = "native"

    def test_policy_follows_a_sandbox_through_its_life(self):
        unshare = ["unshare", f"--map-user={os.geteuid() or 65534}", f"--map-group={os.getegid() or 65534}",
                   "--keep-caps", "--net", "--mount"]
        need(subprocess.run([*unshare, "true"], capture_output=True).returncode == 0, "user namespaces")
        with tempfile.TemporaryDirectory() as scratch:
            done = subprocess.run(
                [*unshare, "sh", "tests/support/far_network.sh", scratch, sys.executable, "-B", "-m",
                 "unittest", f"{__name__}.Enclosed.policy_follows_a_sandbox"],
                cwd=ROOT, env={**os.environ, ENCLOSED: self.runtime}, capture_output=True, text=True,
                timeout=300)
        self.assertEqual(done.returncode, 0, done.stderr)
        need("skipped" not in done.stderr, "sandboxes inside a user namespace")


class Enclosed(AgentTest):
    def reaches(self, host):
        return self.shell(f'[ "$({FETCH.format(host)})" = far ]')["status"] == 0

    def set_network(self, network):
        self.call("PUT", "sandboxes/job/policy",
                  {"network_policy": {"authority": "cluster", "network": network}})

    def policy_follows_a_sandbox(self):
        self.assertIn(ENCLOSED, os.environ)
        self.put_template(setup=FETCH.format("other.example.com") + " >/fetched", setup_network="internet",
                          pool=1, runtime=os.environ[ENCLOSED])
        wait_until(lambda: self.call("GET", "templates")["templates"][0]["warm"], "a warm clone")
        self.create(boot="pool", network_policy={"authority": "cluster", "network": ALLOW})
        self.assertEqual(self.shell("grep far /fetched")["status"], 0)
        self.assertTrue(self.reaches("www.example.com"))
        self.assertFalse(self.reaches("other.example.com"))
        self.assertFalse(self.reaches("93.184.216.10"))

        self.restart(signal.SIGKILL)
        wait_until(lambda: self.reaches("www.example.com"), "the next agent to relay")
        self.call("POST", "sandboxes/job/stop", {})
        self.call("POST", "sandboxes/job/start", {})
        self.assertTrue(self.reaches("www.example.com"))

        self.set_network("internet")
        self.assertTrue(self.reaches("93.184.216.10"))
        self.set_network("none")
        self.assertFalse(self.reaches("93.184.216.10"))

        # Behind NAT, the node's own address looks like any other.
        self.set_network("internet")
        config = {"digest": "1", "cluster": "c", "rank": 0, "gpus_per_node": 0,
                  "peers": [{"rank": 0, "address": "127.0.0.1"}], "public_address": "93.184.216.10"}
        call = json.dumps({"method": "configure", "params": config}).encode()
        with socket.socket(socket.AF_UNIX) as wire:
            wire.connect(str(self.home / "agent.sock"))
            wire.sendall(struct.pack(">III", len(call), 1, 3) + call)
            self.assertEqual(wire.makefile("rb").read(15 + 12)[-1], 4)
        self.assertFalse(self.reaches("www.example.com"))
        self.restart(signal.SIGKILL)
        self.set_network(ALLOW)
        self.assertFalse(self.reaches("www.example.com"))
