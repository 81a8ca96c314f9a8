"""A Docker engine of the tests' own, with images that are made from this machine's files.

It lives in the caller's network namespace, which isolate() has left with no route out, and in mount and
process namespaces that end with it. It knows nothing of any other engine.
"""
import http.client
import io
import json
import os
import pathlib
import re
import shutil
import signal
import socket
import subprocess
import tarfile
import tempfile
import urllib.parse

from tests.support.moto import isolate
from tests.support.program import RIGS, need, wait_until
from tests.support.sshd import SSHD

PATH = f"{RIGS}/docker/usr/sbin:{RIGS}/docker/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TCP_HOST = "tcp://127.0.0.1:2375"
IMAGE, BARE_IMAGE = "node:test", "bare:test"
SSH_PROGRAMS = [SSHD, "/usr/bin/ssh", "/usr/bin/ssh-keygen"]
ACCOUNTS = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nsshd:x:100:65534::/run/sshd:/bin/false\n",
    "etc/group": "root:x:0:\n", "etc/shadow": "root:!:19000::::::\n",
}
# What the engine writes to /etc, /opt and /run stays its own.
# crun refuses a host with both kinds of cgroup, so the engine is shown one.
ENTER = """mount -t tmpfs tmpfs /run && mount -t tmpfs tmpfs /opt && mkdir /run/etc /run/work &&
    mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work overlay /etc || exit
! mountpoint -q /sys/fs/cgroup/unified || umount /sys/fs/cgroup/unified
exec tini -- dockerd --config-file "$0/daemon.json"
"""


def output(*command):
    return subprocess.run(command, env={"PATH": PATH}, check=True, text=True, stdout=subprocess.PIPE,
                          timeout=30).stdout


def ssh_files():
    helpers = list(map(str, pathlib.Path("/usr/lib/openssh").glob("sshd-*")))
    programs = SSH_PROGRAMS + helpers
    return {*programs, *re.findall(r"(/\S+) \(0x", output("ldd", *programs))}


def root_archive(copied=(), scripts=None, renamed=None, lacks=()):
    """BusyBox, with these files of this machine at their own paths or at others, and these scripts."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        def add(name, text="", **facts):
            entry = tarfile.TarInfo(name)
            for key, value in {"size": len(text), "mode": 0o755, **facts}.items():
                setattr(entry, key, value)
            archive.addfile(entry, io.BytesIO(text.encode()))
        add("root", type=tarfile.DIRTYPE)
        add("tmp", type=tarfile.DIRTYPE, mode=0o1777)
        archive.add(shutil.which("busybox", path=PATH), "bin/busybox")
        for applet in set(output("busybox", "--list").split()) - {"busybox", *lacks}:
            add(f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
        for path, name in {**{path: path for path in copied}, **(renamed or {})}.items():
            archive.add(path, name)
        for name, text in {**ACCOUNTS, **(scripts or {})}.items():
            add(name, text)
    return buffer.getvalue()


class Engine:
    def __init__(self):
        for program in "dockerd", "crun", "busybox", "tini", "iptables", "sshd":
            need(shutil.which(program, path=PATH), program)
        isolate()
        self.directory = pathlib.Path(tempfile.mkdtemp(prefix="engine-", dir="/var/tmp"))
        self.socket = self.directory / "socket"
        self.host = f"unix://{self.socket}"
        (self.directory / "daemon.json").write_text(json.dumps({
            "data-root": f"{self.directory}/data", "exec-root": "/run/docker", "pidfile": "/run/docker.pid",
            "hosts": [self.host, TCP_HOST], "tls": False, "dns": ["127.0.0.1"], "default-runtime": "crun",
            "runtimes": {"crun": {"path": "/usr/bin/crun", "runtimeArgs": ["--cgroup-manager=disabled"]}}}))
        with (self.directory / "log").open("w") as log:
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", "unshare", "--mount", "--pid", "--mount-proc",
                 "--kill-child", "sh", "-c", ENTER, self.directory],
                env={"PATH": PATH}, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            wait_until(self.answers, "the engine", seconds=120, pause=0.1)
            self.add_image(IMAGE, root_archive(ssh_files()))
            self.add_image(BARE_IMAGE, root_archive())
        except BaseException:
            self.close()
            raise

    def answers(self):
        assert self.process.poll() is None, (self.directory / "log").read_text()
        try:
            return self.call("GET", "/version")
        except OSError:
            return None

    def close(self):
        """When the first process of its namespace has been waited for, all the others are gone."""
        children = pathlib.Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children")
        for pid in children.read_text().split() if self.process.poll() is None else []:
            os.kill(int(pid), signal.SIGKILL)
        self.process.wait(60)
        shutil.rmtree(self.directory)

    def call(self, method, path, body=None, **query):
        connection = http.client.HTTPConnection("docker")
        connection.sock = socket.socket(socket.AF_UNIX)
        try:
            connection.sock.settimeout(120)
            connection.sock.connect(str(self.socket))
            connection.request(method, f"{path}?{urllib.parse.urlencode(query)}",
                               json.dumps(body) if isinstance(body, dict) else body,
                               {"Content-Type": "application/json"})
            reply = connection.getresponse()
            data = reply.read()
        finally:
            connection.close()
        assert reply.status < 400, (method, path, data)
        return json.loads(data) if data else None

    def add_image(self, name, archive):
        self.call("POST", "/images/create", archive, fromSrc="-", repo=name, changes="ENV FROM_IMAGE=kept")

    def containers(self):
        return self.call("GET", "/containers/json", all=1)

    def networks(self):
        return [each["Name"] for each in self.call("GET", "/networks")
                if each["Name"] not in ("bridge", "host", "none")]

    def volumes(self):
        return [each["Name"] for each in self.call("GET", "/volumes")["Volumes"] or []]

    def leftovers(self):
        return [each["Names"][0] for each in self.containers()] + self.networks() + self.volumes()

    def clear(self):
        for container in self.containers():
            self.call("DELETE", f"/containers/{container['Id']}", force=1)
        for kind, names in ("networks", self.networks()), ("volumes", self.volumes()):
            for name in names:
                self.call("DELETE", f"/{kind}/{name}")
