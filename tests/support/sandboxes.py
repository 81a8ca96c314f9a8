"""A real agent in a scratch directory, with a busybox template, and clients of its sandbox API."""
import contextlib
import functools
import http.client
import json
import os
import pathlib
import shutil
import signal
import socket
import struct
import subprocess
import unittest

from tests.support.program import BUILD, User, need, wait_until

AGENT = BUILD / "gpuprov-agent"


@functools.cache
def applets():
    return subprocess.run(["busybox", "--list"], capture_output=True, text=True, check=True).stdout.split()


def make_image(directory):
    (directory / "bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), directory / "bin")
    for name in set(applets()) - {"busybox"}:
        (directory / "bin" / name).symlink_to("busybox")
    return directory


def processes_with(word):
    """The machine's processes that have this word as an argument."""
    found = []
    for process in pathlib.Path("/proc").glob("[0-9]*"):
        try:
            if word.encode() in (process / "cmdline").read_bytes().split(b"\0"):
                found.append(int(process.name))
        except OSError:
            continue
    return found


class Connection(http.client.HTTPConnection):
    """To a Unix socket in a directory of any length."""

    def __init__(self, path):
        super().__init__("node", timeout=60)
        self.path = path

    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        directory = os.open(self.path.parent, os.O_PATH)
        try:
            self.sock.connect(f"/proc/self/fd/{directory}/{self.path.name}")
        finally:
            os.close(directory)

    def ask(self, verb, path, body=None, **headers):
        self.request(verb, "/v1/" + path, json.dumps(body) if isinstance(body, dict) else body, headers)
        return self.getresponse()


def program_behind(path):
    """The bytes of the program that listens on a socket."""
    with contextlib.closing(Connection(path)) as connection:
        connection.connect()
        pid = int.from_bytes(connection.sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4), "little")
    return pathlib.Path(f"/proc/{pid}/exe").read_bytes()


class AgentTest(unittest.TestCase):
    """Each test has a new agent, which is stopped afterwards."""

    name = "node"

    def setUp(self):
        self.user = User()
        self.addCleanup(self.user.close)
        self.home = self.user.directory / self.name
        self.nap = f"9{os.getpid()}{id(self) % 1000}"  # a length of sleep that no other process has
        self.agent("start", self.home)
        self.addCleanup(self.agent, "stop", self.home)
        self.addCleanup(self.assert_no_crash)
        self.connection = self.connect()

    def assert_no_crash(self):
        if (self.home / "agent.log").exists():
            self.assertNotRegex((self.home / "agent.log").read_text(),
                                "(?m)Sanitizer|runtime error|ended with status (?!(0|137)$)")

    def agent(self, *args, status=0, **options):
        options = {"input": b"", "cwd": self.user.directory, "env": self.user.env, **options}
        done = subprocess.run([AGENT, *args], capture_output=True, timeout=120, **options)
        self.assertEqual(done.returncode, status, done.stderr)
        return done

    def agent_pid(self):
        with socket.socket(socket.AF_UNIX) as peer:
            peer.connect(str(self.home / "api.sock"))
            return int.from_bytes(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4), "little")

    def restart(self, ending):
        with self.between_agents(ending):
            pass

    @contextlib.contextmanager
    def between_agents(self, ending):
        """Signals the agent, and only afterwards lets its supervisor start the next."""
        before = self.agent_pid()
        supervisor = int(pathlib.Path(f"/proc/{before}/stat").read_text().rsplit(")")[-1].split()[1])
        os.kill(supervisor, signal.SIGSTOP)
        try:
            os.kill(before, ending)
            yield
        finally:
            os.kill(supervisor, signal.SIGCONT)

        def replaced():
            try:
                return self.agent_pid() != before
            except OSError:
                return False
        wait_until(replaced, "another agent")
        self.connection = self.connect()

    def connect(self):
        connection = Connection(self.home / "api.sock")
        self.addCleanup(connection.close)
        return connection

    def call(self, verb, path, body=None, code=200):
        response = self.connection.ask(verb, path, body)
        answer = json.loads(response.read())
        self.assertEqual(response.status, code, answer)
        return answer

    def wire(self, method, params, bridged=False):
        """The result of a call on the agent's own wire, made directly or through `connect`."""
        call = json.dumps({"method": method, "params": params}).encode()
        with contextlib.ExitStack() as stack:
            if bridged:
                peer, theirs = map(stack.enter_context, socket.socketpair())
                bridge = subprocess.Popen([AGENT, "connect", self.home], stdin=theirs, stdout=theirs)
                stack.callback(bridge.wait, 60)
                stack.callback(peer.shutdown, socket.SHUT_WR)
            else:
                peer = stack.enter_context(socket.socket(socket.AF_UNIX))
                peer.connect(str(self.home / "agent.sock"))
            peer.settimeout(60)
            peer.sendall(struct.pack(">3I", len(call), 1, 3) + call)
            answers = stack.enter_context(peer.makefile("rb"))
            answers.readline()
            length, _, kind = struct.unpack(">3I", answers.read(12))
            answer = json.loads(answers.read(length))
        self.assertEqual(kind, 4, answer)
        return answer

    def refused(self, code, status, part, *request):
        error = self.call(*request, code=code)["error"]
        self.assertEqual(error["status"], status)
        self.assertIn(part, error["message"])

    def put_template(self, name="box", **fields):
        problem = self.call("GET", "node").get("problem")
        need(not problem, f"sandboxes: {problem}")
        image = self.user.directory / "image"
        request = {"image": str(image if image.exists() else make_image(image)), "wait_ms": 60000}
        template = self.call("PUT", f"templates/{name}", {**request, **fields})
        self.assertEqual(template["state"], "ready", template)

    def create(self, id="job", **fields):
        return self.call("POST", "sandboxes", {"template": "box", "id": id, **fields})

    def shell(self, script, id="job", **fields):
        return self.call("POST", f"sandboxes/{id}/exec", {"script": script, **fields})

    def states(self):
        return {each["id"]: each["state"] for each in self.call("GET", "sandboxes")["sandboxes"]}

    def await_nap(self, taken=True):
        wait_until(lambda: bool(processes_with(self.nap)) == taken, f"sleep to {'start' if taken else 'end'}")
