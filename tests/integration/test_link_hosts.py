"""A link between two hosts, each an sshd in a network namespace of its own.

    host 0 ---- gpuprov ---- host 1
       +------------------------+

No namespace has a route out.
"""
import contextlib
import json
import os
import pathlib
import random
import shutil
import signal
import subprocess

from tests.support.lifecycle import UserTest, processes_in, put, tree
from tests.support.moto import isolate
from tests.support.program import need, wait_until
from tests.support.sshd import SSHD, Sshd

PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
CONTROLLER = "192.0.2.1"
SMALL = {"config.json": b"{}", "shards/0": b"zero"}


def run(*command, input=None):
    return subprocess.run(command, env={"PATH": PATH}, input=input, check=True, text=True,
                          stdout=subprocess.PIPE, timeout=30).stdout


class Host:
    def __init__(self, test, number):
        self.address = f"192.0.2.{10 + number}"
        self.holder = test.enterContext(subprocess.Popen(
            ["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0))
        self.holder.stdin.write(b"\n")
        self.holder.stdout.readline()
        self.enter = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]
        run("ip", "link", "add", f"host{number}", "type", "veth", "peer", "name", "control",
            "netns", str(self.holder.pid))
        test.addCleanup(run, "ip", "link", "delete", f"host{number}")
        run("ip", "address", "add", CONTROLLER, "peer", self.address, "dev", f"host{number}")
        run("ip", "link", "set", f"host{number}", "up")
        self.run("ip", "link", "set", "lo", "up")
        self.wire("control", CONTROLLER)
        self.sshd = test.enterContext(Sshd(enter=self.enter, address=self.address))
        self.work = None

    def run(self, *command, **options):
        return run(*self.enter, *command, **options)

    def wire(self, device, peer):
        self.run("ip", "address", "add", self.address, "peer", peer, "dev", device)
        self.run("ip", "link", "set", device, "up")

    def filter(self, *rules):
        """Replaces the rules for what comes in."""
        self.run("nft", "-f", "-", input="flush ruleset\ntable ip test {\nchain in {\n"
                 "type filter hook input priority 0\n" + "\n".join(rules) + "\n}\n}\n")

    def ports(self):
        """Those that it listens on, other than sshd's."""
        ports = {int(line.split()[3].rpartition(":")[2]) for line in self.run("ss", "-Hltn").splitlines()}
        return sorted(ports - {self.sshd.port})

    def bytes_from_peer(self):
        (device,) = json.loads(self.run("ip", "-json", "-stats", "link", "show", "direct"))
        return device["stats64"]["rx"]["bytes"]

    def kill_agent(self):
        """Kills the agent and its workers, and leaves the supervisor to start them again."""
        pids = processes_in(self.sshd.home / ".gpuprov")
        parents = {pid: int(pathlib.Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
                   for pid in pids}
        victims = [pid for pid in pids if parents[pid] in pids and
                   b"connect" not in pathlib.Path(f"/proc/{pid}/cmdline").read_bytes()]
        assert len(victims) >= 2, victims
        for pid in victims:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


class LinkedHosts(UserTest):
    @classmethod
    def setUpClass(cls):
        need(os.path.exists(SSHD), "openssh-server")
        need(shutil.which("nft", path=PATH), "nftables")
        isolate()

    def setUp(self):
        self.source, self.dest = self.hosts = [Host(self, 0), Host(self, 1)]
        self.source.run("ip", "link", "add", "direct", "type", "veth", "peer", "name", "direct",
                        "netns", str(self.dest.holder.pid))
        self.source.wire("direct", self.dest.address)
        self.dest.wire("direct", self.source.address)
        shutil.copy(self.source.sshd.authorized_keys, self.dest.sshd.authorized_keys)
        super().setUp()
        self.addCleanup(lambda: [host.filter() for host in self.hosts])
        self.declare(None)
        self.user.run("apply")
        for rank, host in enumerate(self.hosts):
            host.work = pathlib.Path(self.user.run("exec", f"gpu/{rank}", "--", "pwd").stdout.strip())
        put(self.source.work / "out", SMALL)

    def declare(self, sync, cluster=(), **link):
        rack = {"type": "ssh", "hosts": [host.sshd.logins[0] for host in self.hosts],
                "key_file": str(self.source.sshd.key_file)}
        links = {} if sync is None else {"ckpt": {
            "from": "gpu/0", "to": "gpu/1", "transports": "tcp", **link,
            "sync": [{"source": "out", "dest": "in", **sync}]}}
        self.user.write(json.dumps({"project": "lab", "providers": {"rack": rack},
                                    "clusters": {"gpu": {"provider": "rack", **dict(cluster)}},
                                    "links": links}))

    def partition(self):
        for host in self.hosts:
            host.filter("iifname direct drop")

    def heal(self):
        for host in self.hosts:
            host.filter()

    def assert_equal_trees(self):
        copy, original = tree(self.dest.work / "in"), tree(self.source.work / "out")
        self.assertEqual(list(copy), list(original))
        self.assertTrue(copy == original)

    def begin_large_copy(self, start=lambda: None):
        """Returns what `start` does, once some of a file that takes seconds has crossed."""
        before = self.dest.bytes_from_peer()
        (self.source.work / "large").write_bytes(random.Random(1).randbytes(48 << 20))
        (self.source.work / "large").rename(self.source.work / "out/large")
        started = start()
        wait_until(lambda: self.dest.bytes_from_peer() > before + (8 << 20), "the copy to begin")
        return started

    def start_apply(self):
        process = self.enterContext(self.user.start("apply"))
        self.addCleanup(process.kill)
        return process

    def test_it_converges_and_leaves_no_port_open_once_removed(self):
        self.assertEqual([host.ports() for host in self.hosts], [[], []])
        self.declare({})
        self.user.run("apply")
        self.assert_equal_trees()
        link = self.link("ckpt")
        self.assertEqual((link["state"], link["transport"], link["relayed"]), ("ready", "tcp", False))
        self.assertEqual([host.ports() for host in self.hosts], [[7100], [7100]])
        self.assert_settled()
        self.declare(None)
        self.user.run("apply")
        self.assertEqual([host.ports() for host in self.hosts], [[], []])
        self.assertEqual(tree(self.dest.work / "in"), SMALL)

    def test_either_end_may_dial(self):
        for number, host in enumerate(self.hosts):
            self.heal()
            host.filter("iifname direct tcp flags & (syn | ack) == syn drop")
            self.declare({}, port=7200 + 2 * number)
            self.user.run("apply")
            self.assertFalse(self.link("ckpt")["relayed"])

    def test_the_agents_finish_a_copy_after_a_partition(self):
        self.declare({"every": "200ms"}, max_bandwidth="100Mbit")
        self.user.run("apply")
        self.begin_large_copy()
        self.partition()
        wait_until(lambda: self.link("ckpt")["state"] != "ready", "status to show it", 120)
        self.assertFalse((self.dest.work / "in/large").exists())
        self.heal()
        wait_until(lambda: self.link("ckpt")["state"] == "ready", "the link to come back", 120)
        wait_until((self.dest.work / "in/large").exists, "the copy to end", 60)
        self.assert_equal_trees()

    def test_an_apply_finishes_a_copy_through_a_partition(self):
        self.declare({}, max_bandwidth="100Mbit")
        self.user.run("apply")
        process = self.begin_large_copy(self.start_apply)
        self.partition()
        self.assertFalse((self.dest.work / "in/large").exists())
        output = process.communicate(timeout=180)
        self.assertEqual(process.returncode, 0, output)
        self.assert_equal_trees()
        self.assertTrue(self.link("ckpt")["relayed"])

    def test_a_copy_survives_a_restart_of_either_agent(self):
        self.declare({}, max_bandwidth="100Mbit")
        self.user.run("apply")
        for host in self.hosts:
            (self.dest.work / "in/large").unlink(missing_ok=True)
            process = self.begin_large_copy(self.start_apply)
            host.kill_agent()
            self.assertFalse((self.dest.work / "in/large").exists())
            output = process.communicate(timeout=180)
            self.assertEqual(process.returncode, 0, output)
            self.assert_equal_trees()

    def test_hosts_that_cannot_reach_each_other_are_relayed(self):
        self.partition()
        self.declare({"every": "1s"})
        self.user.run("apply")
        self.assert_equal_trees()
        link = self.link("ckpt")
        self.assertEqual((link["state"], link["relayed"]), ("ready", True))
        self.assertIn("run only during an apply", self.user.run("status").stdout)
        self.assert_settled()
        put(self.source.work / "out", {"later": b"1"})
        self.assertIn("1 file to copy", self.user.run("plan").stdout)
        self.user.run("apply")
        self.assert_equal_trees()
        self.heal()
        wait_until(lambda: not self.link("ckpt")["relayed"], "a direct connection", 120)

    def test_a_workdir_reaches_hosts_that_let_in_only_ssh(self):
        for host in self.hosts:
            host.filter(f"tcp dport != {host.sshd.port} drop")
        put(self.user.directory / "code", {"train.py": b"v1"})
        self.declare(None, {"workdir": "code", "setup": "cp train.py seen"})
        self.user.run("apply")
        self.assertEqual([(host.work / "seen").read_bytes() for host in self.hosts], [b"v1", b"v1"])
        self.assertEqual([host.ports() for host in self.hosts], [[], []])

    def test_an_end_that_is_down_keeps_the_link_and_holds_up_no_other_node(self):
        self.declare({})
        self.user.run("apply")
        self.dest.sshd.stop()
        err = self.user.run("destroy", "--yes", status=2).stderr
        self.assertIn("link/ckpt: it could not be taken from gpu/1", err)
        self.assertEqual(list(self.user.nodes()), ["cluster/gpu/1"])
        self.dest.sshd.start()
        self.user.run("destroy", "--yes")
        self.assertEqual([host.ports() for host in self.hosts], [[], []])
        self.assertEqual(self.user.json("status")["resources"], [])
