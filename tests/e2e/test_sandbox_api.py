"""The sandbox API of a real agent, over HTTP, on the native runtime."""
import base64
import contextlib
import io
import json
import os
import pathlib
import shutil
import signal
import sqlite3
import subprocess
import tarfile

from tests.support.program import wait_until
from tests.support.sandboxes import AgentTest, processes_with

LINES = {"Accept": "application/x-ndjson"}


class SandboxTest(AgentTest):
    def setUp(self):
        super().setUp()
        self.put_template()
        self.create()

    def stream(self, path="sandboxes/job/exec", **request):
        """A command that has started, on a connection of its own."""
        connection = self.connect()
        response = connection.ask("POST", path, request, **LINES)
        self.assertEqual(json.loads(response.readline()), {"started": True})
        return connection, response

    def rest(self, response):
        *output, last = map(json.loads, response.read().splitlines())
        return "".join(line.get("stdout", "") for line in output), last


class Commands(SandboxTest):
    def test_streams_status_and_surroundings(self):
        self.assertEqual(self.shell("cat; echo $A $PWD; echo no >/dev/stderr; exit 3", input="in\n",
                                    env={"A": "a b"}, workdir="/bin"),
                         {"status": 3, "stdout": "in\na b /bin\n", "stderr": "no\n"})
        self.assertEqual(self.shell("cat")["status"], 0)
        missing = self.call("POST", "sandboxes/job/exec", {"argv": ["absent"]})
        self.assertEqual(missing["status"], 127)
        self.assertIn("absent", missing["stderr"])

    def test_a_sandboxs_own_workdir_is_made(self):
        self.create("plain", settings={"workdir": "/app/src"})
        self.assertEqual(self.shell("pwd", "plain")["stdout"], "/app/src\n")
        self.assertEqual(self.shell("pwd", "plain", workdir="typo")["status"], 126)
        self.create("worker", settings={"workdir": "/app", "command": ["pwd"]})
        wait_until(lambda: self.states()["worker"] == "stopped", "its command to end")
        self.assertEqual(self.connection.ask("GET", "sandboxes/worker/logs").read(), b"/app\n")

    def test_a_sandbox_whose_command_cannot_start_is_not_running(self):
        self.refused(400, "FAILED_PRECONDITION", "cannot enter /bin/busybox/app", "POST", "sandboxes",
                     {"template": "box", "settings": {"workdir": "/bin/busybox/app", "command": ["pwd"]}})
        self.assertEqual(self.states(), {"job": "running"})

    def test_any_bytes_come_back(self):
        data = base64.b64encode(bytes(range(256)) * 4000).decode()
        self.assertEqual(self.shell("cat", input_base64=data)["stdout_base64"], data)

    def test_one_answer_is_bounded_and_lines_are_not(self):
        script = "yes | head -c 6000000"
        answer = self.shell(script)
        self.assertEqual((len(answer["stdout"]), answer["stdout_truncated"]), (4 << 20, True))
        output, last = self.rest(self.stream(script=script)[1])
        self.assertEqual((len(output), last), (6000000, {"status": 0}))

    def test_a_timeout_kills_the_group(self):
        answer = self.shell(f"sleep {self.nap} & wait", timeout_ms=200)
        self.assertEqual((answer["status"], answer["timed_out"]), (137, True))
        self.await_nap(False)

    def test_a_background_child_holds_nothing_up_and_may_go_on_printing(self):
        script = "(until test -e /go; do sleep 0.02; done; echo a && touch /printed) & echo b"
        self.assertEqual(self.shell(script)["stdout"], "b\n")
        self.shell("touch /go")
        wait_until(lambda: self.shell("test -e /printed")["status"] == 0, "the child")

    def test_a_caller_that_goes_takes_its_command_along(self):
        for headers in {}, LINES:
            connection = self.connect()
            connection.request("POST", "/v1/sandboxes/job/exec", json.dumps({"argv": ["sleep", self.nap]}),
                               headers)
            self.await_nap()
            connection.close()
            self.await_nap(False)

    def test_a_caller_that_does_not_read_slows_only_its_command(self):
        connection, response = self.stream(script="head -c 20000000 /dev/zero | tr '\\0' a; touch /done")
        self.assertEqual(self.shell("sleep 0.5; test -e /done")["status"], 1)
        self.assertEqual(len(self.rest(response)[0]), 20000000)

    def test_input_and_signals_reach_a_named_command(self):
        named = "sandboxes/job/processes/p/"
        _, response = self.stream(script="cat; exec sleep " + self.nap, process="p")
        self.refused(409, "ALREADY_EXISTS", "named p", "POST", "sandboxes/job/exec",
                     {"script": "true", "process": "p"})
        self.call("POST", named + "input", {"data": "one "})
        self.call("POST", named + "input", {"data": "two", "close": True})
        self.refused(400, "FAILED_PRECONDITION", "no more input", "POST", named + "input", {"data": "x"})
        self.refused(400, "FAILED_PRECONDITION", "no terminal", "POST", named + "resize?rows=1&columns=1")
        self.await_nap()
        self.assertIn(f"sleep {self.nap}",
                      [each["command"] for each in self.call("GET", "sandboxes/job/processes")["processes"]])
        self.call("POST", named + "signal", {"signal": signal.SIGTERM})
        self.assertEqual(self.rest(response), ("one two", {"status": 143}))
        self.refused(404, "NOT_FOUND", "named p", "POST", named + "signal", {"signal": 1})

    def test_a_terminal_has_a_size_that_can_change(self):
        _, response = self.stream(script="stty size; read x; stty size", process="p",
                                  terminal={"rows": 10, "columns": 50})
        self.assertIn("10 50", json.loads(response.readline())["stdout"])
        self.call("POST", "sandboxes/job/processes/p/resize", {"rows": 11, "columns": 51})
        self.call("POST", "sandboxes/job/processes/p/input", {"data": "\n"})
        self.assertIn("11 51\r\n", self.rest(response)[0])
        ended = self.shell("wc -c", input="abc", terminal={"rows": 1, "columns": 9})
        self.assertEqual(ended["stdout"], "abc3\r\n")

    def test_deleting_the_sandbox_ends_its_commands(self):
        _, response = self.stream(argv=["sleep", self.nap])
        self.call("DELETE", "sandboxes/job")
        last = self.rest(response)[1]
        self.assertIn(last.get("status") or last["error"]["status"], (137, "ABORTED"))
        self.refused(404, "NOT_FOUND", "job", "POST", "sandboxes/job/exec", {"script": "true"})

    def test_a_bad_command_is_refused_before_anything_is_made(self):
        for request, part in [
                ({}, "either argv"), ({"argv": ["a"], "script": "b"}, "either argv"),
                ({"argv": [1]}, "must be text"), ({"argv": ["a", None]}, "must be text"),
                ({"script": "a\0b"}, "NUL"), ({"script": "a" * 131072}, "128 KiB"),
                ({"script": "a", "env": {"A=": "b"}}, "cannot name"),
                ({"script": "a", "input_base64": "!!!!"}, "base64"),
                ({"script": "a", "terminal": {"rows": 0, "columns": 1}}, "1 to 65535"),
                ({"script": "a", "timeout_ms": -1}, "timeout_ms"),
                ({"script": "a", "timeout_ms": "1s"}, "timeout_ms"), ({"script": "a", "nope": 1}, "nope")]:
            with self.subTest(part):
                self.refused(400, "INVALID_ARGUMENT", part, "POST", "sandboxes/job/exec", request)
                self.refused(400, "INVALID_ARGUMENT", part, "POST", "run", {"template": "box", **request})
        self.assertEqual(len(self.call("GET", "outbox")["entries"]), 1)


class Run(SandboxTest):
    def test_run_leaves_nothing(self):
        answer = self.call("POST", "run", {"template": "box", "script": "cat; exit 4", "input": "a"})
        self.assertEqual((answer["status"], answer["stdout"], answer["boot"]), (4, "a", "cold"))
        self.assertEqual(self.states(), {"job": "running"})

    def test_run_never_deletes_what_it_did_not_make(self):
        self.refused(409, "ALREADY_EXISTS", "would delete", "POST", "run",
                     {"template": "box", "id": "job", "script": "true"})
        self.assertEqual(self.states(), {"job": "running"})

    def test_its_sandbox_goes_with_the_caller_or_the_agent(self):
        for end in "caller", signal.SIGKILL, signal.SIGTERM:
            connection, response = self.stream("run", template="box", argv=["sleep", self.nap])
            self.assertEqual(len(self.states()), 2)
            if end != "caller":
                self.restart(end)
            connection.close()
            wait_until(lambda: self.states() == {"job": "running"}, "the sandbox to go")
            self.await_nap(False)

    def test_it_has_no_more_than_the_callers_role(self):
        request = {"template": "box", "script": "true"}
        self.refused(403, "PERMISSION_DENIED", "observer", "POST", "run?role=observer", request)
        self.refused(403, "PERMISSION_DENIED", "local", "POST", "run?role=controller",
                     {**request, "lifecycle_policy": {"authority": "local", "ttl": "1h"}})


class Files(SandboxTest):
    def test_a_file_goes_there_and_back_through_curl(self):
        def curl(path, *args):
            return subprocess.run(["curl", "-sS", "--fail", "--unix-socket", "api.sock", *args,
                                   "http://node/v1/sandboxes/job/" + path], cwd=self.home, env=self.user.env,
                                  capture_output=True, check=True, timeout=60).stdout
        data = os.urandom(5 << 20)
        (self.user.directory / "data").write_bytes(data)
        curl("file?path=/new/a%20b&mode=750", "-T", self.user.directory / "data")
        self.assertEqual(curl("file?path=/new/a+b"), data)
        self.assertEqual(json.loads(curl("exec", "-d", '{"script": "stat -c %a /new/*"}'))["stdout"], "750\n")

    def test_empty_missing_and_unfit_files(self):
        self.call("PUT", "sandboxes/job/file?path=empty", b"")
        response = self.connection.ask("GET", "sandboxes/job/file?path=empty")
        self.assertEqual((response.status, response.read()), (200, b""))
        self.refused(404, "NOT_FOUND", "/absent", "GET", "sandboxes/job/file?path=/absent")
        self.refused(404, "NOT_FOUND", "login.json", "GET", f"sandboxes/job/file?path={self.home}/login.json")
        self.refused(400, "FAILED_PRECONDITION", "regular", "PUT", "sandboxes/job/file?path=/bin",
                     b"x" * 3000000)
        self.refused(400, "INVALID_ARGUMENT", "octal", "PUT", "sandboxes/job/file?path=a&mode=9", b"")
        self.refused(400, "INVALID_ARGUMENT", "path", "GET", "sandboxes/job/file")

    def test_a_tree_as_tar(self):
        self.shell("mkdir -p /t/d && echo a >/t/d/f")
        archive = self.connection.ask("GET", "sandboxes/job/archive?path=/t").read()
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            self.assertEqual(tar.extractfile("t/d/f").read(), b"a\n")
        self.call("PUT", "sandboxes/job/archive?path=/copy", archive)
        self.assertEqual(self.shell("cat /copy/d/f")["stdout"], "a\n")

    def test_logs_are_followed_to_the_end_and_kept(self):
        self.assertEqual(self.connection.ask("GET", "sandboxes/job/logs?follow=true").read(), b"")
        self.create("talker", settings={"command": "echo a; until test -e /go; do sleep 0.02; done; echo b"})
        response = self.connect().ask("GET", "sandboxes/talker/logs?follow=true")
        self.assertEqual(response.readline(), b"a\n")
        self.connection.ask("PUT", "sandboxes/talker/file?path=/go", b"").read()
        self.assertEqual(response.read(), b"b\n")
        self.assertEqual(self.connection.ask("GET", "sandboxes/talker/logs").read(), b"a\nb\n")


def cgroups_of(uid):
    found = subprocess.run(["find", "/sys/fs/cgroup", "-type", "d", "-name", f"*{uid}*"],
                           capture_output=True, text=True)
    return found.stdout.split()


class Agent(AgentTest):
    def start_sleeper(self):
        self.put_template()
        settings = {"command": ["sleep", self.nap]}
        if "problem" not in self.call("POST", "node", {"settings": {"pids": 50}}):
            settings["pids"] = 50
        uid = self.create(settings=settings)["uid"]
        self.await_nap()
        self.assertEqual(bool(cgroups_of(uid)), "pids" in settings)
        return uid

    def assert_nothing_left(self, uid):
        self.await_nap(False)
        wait_until(lambda: not cgroups_of(uid), "its cgroups to go")
        self.assertNotIn(str(self.home), pathlib.Path("/proc/self/mounts").read_text())
        self.assertFalse(self.home.exists())

    def test_questions_leave_nothing_on_disk(self):
        before = sorted(self.home.rglob("*"))
        self.assertEqual(self.call("GET", "node")["sandboxes"], 0)
        self.call("POST", "node", {"settings": {"memory": "64MiB", "disk": "64MiB"}})
        self.assertEqual(self.states(), {})
        self.assertEqual(self.call("GET", "templates"), {"templates": []})
        self.assertEqual(self.call("GET", "outbox")["entries"], [])
        self.refused(404, "NOT_FOUND", "box", "POST", "sandboxes", {"template": "box"})
        self.assertEqual(sorted(self.home.rglob("*")), before)

    def test_sandboxes_outlive_the_agent_and_go_with_stop(self):
        uid = self.start_sleeper()
        pids = processes_with(self.nap)
        self.shell("echo kept >/file")
        for end in signal.SIGKILL, signal.SIGTERM:
            self.restart(end)
            self.assertEqual(self.shell("cat /file")["stdout"], "kept\n")
            self.assertEqual(processes_with(self.nap), pids)
        self.assert_no_crash()
        self.agent("stop", self.home)
        self.assert_nothing_left(uid)

    def test_removing_the_directory_purges_them(self):
        uid = self.start_sleeper()
        subprocess.run(["chmod", "-R", "u+rwX", self.home], stderr=subprocess.DEVNULL)
        wait_until(lambda: shutil.rmtree(self.home, ignore_errors=True) or not self.home.exists(), "removal")
        self.assert_nothing_left(uid)

    def test_a_journal_that_cannot_be_used_is_named_and_left_alone(self):
        uid = self.start_sleeper()
        journal = self.home / "sandboxes/journal.db"
        with self.between_agents(signal.SIGTERM):
            with contextlib.closing(sqlite3.connect(journal, timeout=60)) as database:
                database.execute("pragma user_version = 999")
        self.refused(400, "FAILED_PRECONDITION", "format 999", "GET", "sandboxes")
        self.agent("start", self.home)
        self.assertTrue(processes_with(self.nap))
        self.agent("stop", self.home)
        self.assert_nothing_left(uid)


class LongDirectory(AgentTest):
    name = "n" * 200

    def test_the_socket_and_the_commands_work(self):
        self.put_template()
        done = self.agent("sandbox", "run", "--dir", self.home, "box", "--", "echo a")
        self.assertEqual(done.stdout, b"a\n")


class Elevated(AgentTest):
    """An agent that is root for a login that is not, as after sudo on a node."""

    LOGIN = 61000

    def setUp(self):
        if os.geteuid() != 0:
            self.skipTest("needs root, to work for another user")
        super().setUp()
        record = json.loads((self.home / "login.json").read_text())
        self.agent("stop", self.home)
        self.home.mkdir()
        (self.home / "login.json").write_text(json.dumps(
            {**record, "uid": self.LOGIN, "gid": self.LOGIN, "groups": [], "elevated": True}))
        self.user.directory.chmod(0o711)
        for path in self.home, self.home / "login.json":
            os.chown(path, self.LOGIN, self.LOGIN)
        self.agent("start", self.home)

    def test_sandboxes_work_and_the_agents_other_files_stay_the_logins(self):
        self.put_template(setup="echo built >/file")
        for rank, extra in enumerate([{"gpus_per_node": 0}, {}]):
            self.create(f"job{rank}", settings={"mounts": [{"source": ".", "dest": "/w", "writable": True}]})
            self.assertEqual(self.shell(f"cp /file /w/{rank}", f"job{rank}")["status"], 0)
            self.wire("configure", {"digest": "d", "cluster": "c", "rank": 0, **extra,
                                    "peers": [{"rank": 0, "address": "127.0.0.1"}]})
            done = self.wire("setup", {"script": f"cat {rank}", "digest": str(rank), "wait_ms": 60000})
            self.assertEqual(done["tail"], "built\n")
            owners = {path.name: path.lstat().st_uid for path in [*self.home.iterdir(), self.home / "work/0"]}
            self.assertEqual([name for name in owners if owners[name] != self.LOGIN], ["sandboxes"])
            self.restart(signal.SIGKILL)


class Roles(AgentTest):
    def setUp(self):
        if os.geteuid() != 0:
            self.skipTest("needs root, to be other users")
        super().setUp()
        self.user.directory.chmod(0o711)
        self.socket = self.user.directory / "shared.sock"

    def table(self, text):
        (self.home / "roles").write_text(f"[socket]\npath = {self.socket}\n{text}")
        self.agent("start", self.home)

    def ask(self, uid, path, *args, groups=(), socket=None):
        """The HTTP code that another user gets."""
        return subprocess.run(
            ["curl", "-s", "-o", "/dev/null", "-w", "%{http_code}", "--unix-socket", socket or self.socket,
             "http://node/v1/" + path, *args], user=uid, group=uid, extra_groups=groups, env=self.user.env,
            capture_output=True, text=True, timeout=60).stdout

    def test_peers_have_the_roles_of_the_table(self):
        self.put_template()
        self.table("[users]\n61001 = observer\n61002 = operator\n[groups]\n61010 = controller\n")
        create = "sandboxes", "-d", '{"template": "box", "id": "made"}'
        local = "sandboxes", "-d", '{"template": "box", "network_policy": {"authority": "local"}}'
        self.assertEqual(self.ask(61003, "sandboxes"), "403")
        self.assertEqual(self.ask(61001, "sandboxes"), "200")
        self.assertEqual(self.ask(61001, *create, groups=[61010]), "403")
        self.assertEqual(self.ask(61001, "sandboxes?role=operator", *create[1:]), "403")
        self.assertEqual(self.ask(61003, *local, groups=[61010]), "403")
        self.assertEqual(self.states(), {})
        self.assertEqual(self.ask(61003, *create, groups=[61010]), "200")
        self.assertEqual(self.ask(61002, *local), "200")
        self.assertEqual(self.ask(61002, "sandboxes", socket=self.home / "api.sock"), "000")
        self.table("")
        self.assertEqual(self.ask(61002, "sandboxes"), "403")
        self.agent("stop", self.home)
        self.assertFalse(self.socket.exists())

    def test_only_a_peer_that_may_upload_has_a_large_body_read(self):
        self.put_template()
        self.create()
        self.table("[users]\n61001 = observer\n61002 = controller\n")
        body = self.user.directory / "body"
        body.write_bytes(bytes(2 << 20))
        body.chmod(0o644)
        self.assertEqual([self.ask(uid, "sandboxes/job/file?path=/body", "-T", body)
                          for uid in (61001, 61002, 61003)], ["413", "200", "413"])

    def test_an_observer_gets_no_digest_that_env_went_into(self):
        def digests(role):
            answers = [self.call("GET", f"{path}?role={role}")
                       for path in ("templates", "sandboxes", "sandboxes/job", "outbox")]
            return [json.dumps(each).count(digest) for each in answers for digest in (version, "c0ffee!")]

        self.put_template(defaults={"env": {"PIN": "1234"}})
        declared = {"index": 3, "fingerprint": "c0ffee!"}
        version = self.create(declared=declared)["template_version"]
        self.assertEqual(digests("observer"), [0] * 8)
        self.assertEqual(self.call("GET", "sandboxes/job?role=observer")["declared"], {"index": 3})
        self.assertEqual(digests("controller"), [1, 0] + [1] * 6)

    def test_a_file_at_the_sockets_path_is_kept(self):
        self.socket.write_text("mine")
        self.table("")
        self.assertEqual(self.socket.read_text(), "mine")
        self.assertIn("left alone", (self.home / "agent.log").read_text())
