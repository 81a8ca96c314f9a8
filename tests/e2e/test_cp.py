"""`gpuprov cp` and `link bench`, between this machine, local nodes and hosts of a real sshd."""
import contextlib
import json
import os
import pathlib
import pty
import random
import re
import resource
import signal
import time

from tests.support.lifecycle import UserTest
from tests.support.program import need, wait_until
from tests.support.sshd import SSHD, Sshd
from tests.support.workers import agent_processes, workers_in

MIB = 1 << 20
ODD_NAME = os.fsdecode(b"$(touch x) 'a\"\n*\xff")
TREE = {"a": b"alpha", "empty": b"", "deep/er/b": b"beta" * 5000, ODD_NAME: b"odd"}


def write_tree(top, files):
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content)


def read_tree(top):
    return {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*") if path.is_file()}


class CopyTest(UserTest):
    def assert_nothing_is_left(self, *directories):
        wait_until(lambda: not workers_in(self.user.directory, *directories), "the workers to end")
        for directory in (self.user.directory, *directories):
            self.assertEqual([path for path in directory.rglob("*") if "links" in path.parts[-2:]
                              or path.name == "here" or "unfinished" in path.name], [])


class Local(CopyTest):
    def start_nodes(self, count, **options):
        self.user.write(f"project: demo\nclusters:\n  train: {{provider: local, nodes: {count}}}\n")
        self.user.run("apply", **options)
        self.here = self.user.directory
        self.work = [pathlib.Path(node["directory"]) for node in self.user.nodes().values()]

    def test_a_tree_goes_there_and_back(self):
        self.start_nodes(2)
        write_tree(self.here / "data", TREE)
        self.assertRegex(self.user.run("cp", "data", "train/0:").stdout,
                         r"\ACopied 4 files, 19.5 KiB, in [\d.]+s\.\n\Z")
        self.assertIn("0 files, 0 bytes", self.user.run("cp", "data", "train/0:").stdout)
        self.user.run("cp", "train/0:data", "cluster/train/1:new/name")
        self.user.run("cp", "train/1:new/name", "./a:b")
        for copy in (self.work[0] / "data", self.work[1] / "new/name", self.here / "a:b"):
            self.assertEqual(read_tree(copy), TREE)
        self.assert_nothing_is_left()

    def test_it_names_the_copy_as_cp_does(self):
        self.start_nodes(1)
        write_tree(self.here / "data", {"a": b"1", ODD_NAME: b"2"})
        for source, dest in [("data/a", "file"), ("data/a", "new/"), ("data/.", "new"), ("data/", "new"),
                             (f"data/{ODD_NAME}", f"{ODD_NAME}2"), ("train/0:file", "twin")]:
            self.user.run("cp", source, f"train:{dest}")
        self.assertEqual(set(read_tree(self.work[0])), {
            "file", "twin", "new/a", f"new/{ODD_NAME}", "new/data/a", f"new/data/{ODD_NAME}", f"{ODD_NAME}2"})
        self.user.run("cp", "train/0:file", "train/0:~/at-home")
        self.assertEqual((self.here / "at-home").read_bytes(), b"1")

    def test_exclude_and_delete(self):
        self.start_nodes(1)
        write_tree(self.here / "data", {"a": b"1", "b.log": b"2"})
        write_tree(self.work[0] / "data", {"stale": b"3", "kept.log": b"4"})
        self.user.run("cp", "--exclude", "*.log", "data", "train:")
        self.assertEqual(set(read_tree(self.work[0] / "data")), {"a", "stale", "kept.log"})
        stats = self.user.json("cp", "--exclude", "*.log", "--delete", "data", "train:")["stats"]
        self.assertEqual((stats["files"], stats["files_changed"], stats["deleted"]), (1, 0, 1))
        self.assertEqual(set(read_tree(self.work[0] / "data")), {"a", "kept.log"})

    def test_the_state_directory_is_neither_sent_nor_deleted(self):
        self.user.state = self.user.directory / "code/state"
        self.user.env["GPUPROV_HOME"] = str(self.user.state)
        self.start_nodes(1)
        write_tree(self.here / "code", {"a": b"1"})
        self.user.run("cp", "code", "train:")
        self.assertEqual(read_tree(self.work[0]), {"code/a": b"1"})
        write_tree(self.here / "other/code", {"state/journal.db": b"not one", "b": b"2"})
        for source, dest in (f"{self.here}/other/code", "."), (f"{self.here}/other/code/.", "code"):
            self.user.run("cp", "--delete", f"train/0:{source}", dest)
            self.assertEqual(sorted(os.listdir(self.here / "code")), ["b", "state"])
            self.assert_settled()

    def test_nodes_relay_so_the_source_sends_one_copy(self):
        self.start_nodes(5)
        files = {"weights": random.randbytes(4 * MIB), **TREE}
        write_tree(self.work[0] / "model", files)
        (self.work[2] / "model").mkdir()
        result = self.user.json("cp", "--transport", "tcp", "train/0:model", "train:")
        self.assertEqual([each["by"] for each in result["destinations"]].count("train/0"), 1)
        self.assertEqual(len(result["destinations"]), 4)
        self.assertTrue(4 * MIB < result["source_bytes_sent"] < 5 * MIB, result)
        for work in self.work:
            self.assertEqual(read_tree(work / "model"), files)

    def test_a_relay_spreads_none_of_its_own_files(self):
        self.start_nodes(4)
        write_tree(self.here / "code", TREE)
        for rank in (0, 2):
            write_tree(self.work[rank], {f"private{rank}": b"mine"})
        self.user.run("cp", "code/.", "train:")
        for rank, work in enumerate(self.work):
            self.assertEqual(read_tree(work), TREE | ({} if rank % 2 else {f"private{rank}": b"mine"}))

    def test_one_node_that_fails_stops_no_other(self):
        self.start_nodes(4)
        write_tree(self.here / "data", TREE)
        write_tree(self.work[2], {"data": b"in the way"})
        result = self.user.run("cp", "data", "train:", status=2)
        self.assertRegex(result.stderr, r"\Aerror: train/2: .*data.*\n\Z")
        self.assertIn("to 3 of 4 nodes", result.stdout)
        self.assertEqual(read_tree(self.work[2]), {"data": b"in the way"})
        self.assertEqual(read_tree(self.work[3] / "data"), TREE)

    def test_refusals_change_nothing(self):
        self.start_nodes(2)
        write_tree(self.here, {"a": b"1"})
        for words, status, message in [
            (["a", "b"], 1, "both paths are on this machine"),
            (["", "train:"], 1, "a path is empty"),
            (["train:a", "b"], 1, "name one as the source, as in train/0:a"),
            (["a", "b:c"], 1, "./a:b"),
            (["nothing", "train:"], 1, f"here: {self.here}/nothing does not exist"),
            (["--delete", "train/0:nothing", "a"], 1, f"train/0: {self.work[0]}/nothing does not exist"),
            (["--transport", "pigeon", "a", "train:"], 2, '"pigeon" is unknown'),
        ]:
            self.assertIn(message, self.user.run("cp", *words, status=status).stderr)
        self.assertEqual([read_tree(work) for work in self.work], [{}, {}])
        self.assertEqual((self.here / "a").read_bytes(), b"1")
        self.assert_nothing_is_left()

    def test_a_file_that_does_not_fit_leaves_the_old_one(self):
        self.start_nodes(1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB)))
        write_tree(self.here, {"big": random.randbytes(3 * MIB)})
        write_tree(self.work[0], {"big": b"old"})
        self.assertRegex(self.user.run("cp", "big", "train:", status=2).stderr,
                         "train/0: .*big.*File too large")
        self.assertEqual((self.work[0] / "big").read_bytes(), b"old")

    def test_a_stopped_agent_is_started(self):
        self.start_nodes(1)
        write_tree(self.here, {"a": b"1"})
        for pid in agent_processes("supervise", self.here):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        wait_until(lambda: not agent_processes("supervise", self.here), "the agent to end")
        self.user.run("cp", "a", "train:")
        self.assertEqual(read_tree(self.work[0]), {"a": b"1"})

    def test_link_bench_measures_each_pair(self):
        self.user.write("""\
            project: demo
            clusters:
              train: {provider: local, nodes: 2}
            links:
              fast: {from: train/0, to: train/1, transports: [tcp]}
            """)
        self.user.run("apply")
        pair, = self.user.json("link", "bench", "fast")["pairs"]
        self.assertEqual([pair[key] for key in ("from", "to", "transport", "encrypted", "relayed")],
                         ["train/0", "train/1", "tcp", True, False])
        self.assertEqual([rate["block_bytes"] for rate in pair["rates"] if rate["bytes_per_second"] > 0],
                         [4096, 65536, MIB, 16 * MIB])
        self.assertRegex(self.user.run("link", "bench", "link/fast").stdout,
                         r"16MiB\ntrain/0 +train/1 +tcp\+tls +[\d.]+us( +[\d.]+ ?[MG]bit\S*){4}\n")
        self.assertIn("slow", self.user.run("link", "bench", "slow", status=1).stderr)
        self.assertIn("`link bench NAME`", self.user.run("link", "fast", "bench", status=1).stderr)

    def start_stalled_copy(self, **options):
        """Starts a copy to a new directory, and lets the node's worker creep a quarter of the way."""
        self.start_nodes(1)
        files = {"big": random.randbytes(MIB) * 128}
        write_tree(self.here / "data", files)
        copy = self.enterContext(self.user.start("cp", "--transport", "tcp", "data", "train:new", **options))
        self.addCleanup(copy.kill)
        worker, = wait_until(lambda: workers_in(self.work[0]), "the worker", pause=0)
        self.addCleanup(lambda: worker in workers_in(self.work[0]) and os.kill(worker, signal.SIGCONT))

        def creep():
            os.kill(worker, signal.SIGCONT)
            time.sleep(0.001)
            os.kill(worker, signal.SIGSTOP)
            for path in self.work[0].glob("new/*"):
                with contextlib.suppress(OSError), path.open("rb") as part:
                    if any(os.pread(part.fileno(), 64, 32 * MIB)):
                        return True

        wait_until(creep, "a part of the file", pause=0.001)
        return files, copy, worker

    def test_a_killed_copy_leaves_nothing_running_and_resumes(self):
        files, copy, worker = self.start_stalled_copy()
        copy.kill()
        copy.wait()
        os.kill(worker, signal.SIGCONT)
        wait_until(lambda: not workers_in(self.here), "the workers to end")
        stats = self.user.json("cp", "data", "train:new")["stats"]
        self.assertLess(stats["bytes_changed"], stats["bytes"])
        self.assertTrue(read_tree(self.work[0] / "new") == files)
        self.assert_nothing_is_left()

    def test_a_terminal_shows_progress_until_ctrl_c(self):
        terminal, inner = pty.openpty()
        self.addCleanup(os.close, terminal)
        self.addCleanup(os.close, inner)
        os.set_blocking(terminal, False)
        files, copy, worker = self.start_stalled_copy(
            stderr=inner, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        shown = bytearray()

        def bar_is_shown():
            with contextlib.suppress(BlockingIOError):
                shown.extend(os.read(terminal, 65536))
            return re.search(rb"\r\[#* +\] +\d+%  [\d.]+ MiB of 128.0 MiB", shown)

        wait_until(bar_is_shown, "the bar")
        copy.send_signal(signal.SIGINT)
        self.assertEqual(copy.wait(30), -signal.SIGINT)
        os.kill(worker, signal.SIGCONT)
        wait_until(lambda: not workers_in(self.here), "the workers to end")


class Hosts(CopyTest):
    def setUp(self):
        need(os.path.exists(SSHD), "openssh-server")
        self.hosts = [self.enterContext(Sshd()), self.enterContext(Sshd())]
        self.hosts[1].authorized_keys.write_text(self.hosts[0].authorized_keys.read_text())
        super().setUp()
        self.files = {"big": random.randbytes(9 * MIB), **TREE}
        write_tree(self.user.directory / "data", self.files)

    def declare(self, **provider):
        rack = {"type": "ssh", "hosts": [host.logins[0] for host in self.hosts],
                "key_file": str(self.hosts[0].key_file), **provider}
        self.user.write(json.dumps({"project": "lab", "providers": {"rack": rack},
                                    "clusters": {"gpu": {"provider": "rack"}}}))
        self.user.run("apply")

    def test_hosts_behind_a_jump_are_reached_through_ssh(self):
        self.declare(jump=self.hosts[0].logins[0])
        there = self.user.json("cp", "--transport", "tcp", "data", "gpu:~")["destinations"]
        self.assertEqual([(each["by"], each.get("tunnelled")) for each in there],
                         [("here", True), ("gpu/0", None)])
        self.user.run("cp", "--transport", "tcp", "gpu/1:~/data", "back")
        self.assertTrue(read_tree(self.user.directory / "back") == self.files)
        self.assert_nothing_is_left(*(host.home for host in self.hosts))

    def test_an_unreachable_host_is_named_and_the_other_is_served(self):
        self.declare()
        self.hosts[0].stop()
        self.addCleanup(self.hosts[0].start)
        result = self.user.run("cp", "data", "gpu:~", status=255)
        self.assertRegex(result.stderr, r"\Aerror: gpu/0: .*refused.*\n\Z")
        self.assertTrue(read_tree(self.hosts[1].home / "data") == self.files)
        self.assertRegex(self.user.run("cp", "gpu/0:x", "gpu/1:", status=255).stderr, "gpu/0: .*refused")
        self.assert_nothing_is_left(self.hosts[1].home)
