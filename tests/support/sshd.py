"""A real sshd on loopback, run by the current user, who logs in to it as that same user.

A login gets a scratch home, and a PATH on which sudo and systemctl fail and crontab keeps its table
in a scratch file, so nothing it runs reaches the real home or the system.

Run as a program, it serves the C tests: see sshd.h.
"""
import contextlib
import functools
import json
import os
import pathlib
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time

SSHD = "/usr/sbin/sshd"
ADDRESSES_MAX = 16  # that one sshd listens on
CRONTAB = """case $1 in
-l) cat "$table" 2>/dev/null || { echo 'no crontab for this user' >&2; exit 1; } ;;
-r) rm "$table" ;;
*) cat "$1" >"$table.$$" && mv "$table.$$" "$table" ;;
esac"""


@functools.cache
def sshd_command():
    """As root, sshd needs /run/sshd. It gets a /run of its own, except where that is forbidden."""
    private = ["unshare", "--mount", "sh", "-c",
               'mount -t tmpfs tmpfs /run && mkdir -m 755 /run/sshd && exec "$@"', "sh"]
    if os.getuid() == 0:
        if subprocess.run([*private, "true"], stderr=subprocess.DEVNULL).returncode == 0:
            return [*private, SSHD]
        os.makedirs("/run/sshd", 0o755, exist_ok=True)
    return [SSHD]


def make_key(path, kind="ed25519"):
    """Replaces the key at path, and returns its public half as known_hosts has it."""
    public = pathlib.Path(f"{path}.pub")
    for each in (pathlib.Path(path), public):
        each.unlink(missing_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", "", "-f", path], check=True)
    return " ".join(public.read_text().split()[:2])


def descendants(pid):
    children = {}
    for stat in pathlib.Path("/proc").glob("[0-9]*/stat"):
        try:
            parent = int(stat.read_text().rpartition(")")[2].split()[1])
        except (OSError, IndexError):
            continue
        children.setdefault(parent, []).append(int(stat.parent.name))
    found = list(children.get(pid, []))
    for each in found:
        found += children.get(each, [])
    return found


class Sshd:
    """Listens on one port of 127.0.0.1 to 127.0.0.N, hosts that share one home and one key.

    `config` holds lines of sshd_config, which outrank the rig's own. Agents outlive stop(), as
    they outlive a real sshd, and close() ends those that are left. With `enter`, a command that
    runs another in a network namespace, it is one host there, at `address`.
    """

    def __init__(self, hosts=1, config="", directory=None, enter=(), address=None):
        self.directory = pathlib.Path(tempfile.mkdtemp(prefix="sshd-", dir=directory))
        self.enter = enter
        self.addresses = [address] if address else [f"127.0.0.{n + 1}" for n in range(hosts)]
        self.user = pwd.getpwuid(os.getuid()).pw_name
        self.home = self.directory / "home"
        self.bin = self.directory / "bin"
        self.key_file = self.directory / "key"
        self.authorized_keys = self.directory / "authorized_keys"
        self.log = self.directory / "log"
        self.crontab = self.directory / "crontab"
        self.login_env = {"HOME": self.home, "ZDOTDIR": self.home,
                          "PATH": f"{self.bin}:/usr/bin:/bin"}
        self.config = config
        self.processes = []

        # Bound and never listening, it keeps the port ours while the server is stopped.
        self.reservation = socket.socket()
        self.reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.reservation.bind(("127.0.0.1", 0))
        self.port = self.reservation.getsockname()[1]
        self.logins = [f"{self.user}@{address}:{self.port}" for address in self.addresses]

        self.home.mkdir()
        self.bin.mkdir()
        self.stand_in("sudo", "echo 'sudo: a password is required' >&2; exit 1")
        self.stand_in("systemctl", "echo 'System has not been booted with systemd' >&2; exit 1")
        self.stand_in("crontab", f"table='{self.crontab}'\n{CRONTAB}")
        self.host_key = make_key(self.directory / "host_key")
        self.authorized_keys.write_text(make_key(self.key_file) + "\n")
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def stand_in(self, name, script):
        """Puts a shell script on the PATH of logins."""
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def start(self):
        for first in range(0, len(self.addresses), ADDRESSES_MAX):
            self._serve(self.addresses[first:first + ADDRESSES_MAX])

    def _serve(self, addresses):
        config = self.directory / f"config-{addresses[0]}"
        config.write_text("\n".join([
            "MaxStartups 1000",  # of this one, unlike the rest, sshd takes the last value
            self.config,
            *(f"ListenAddress {address}:{self.port}" for address in addresses),
            f"HostKey {self.directory}/host_key",
            f"AuthorizedKeysFile {self.authorized_keys}",
            "SetEnv " + " ".join(f'{name}="{value}"' for name, value in self.login_env.items()),
            "PidFile none", "StrictModes no", "UsePAM no", "PermitUserRC no",
            "PasswordAuthentication no", "KbdInteractiveAuthentication no",
            "Subsystem sftp internal-sftp", ""]))
        self.log.touch()
        logged = len(self.log.read_text())
        with self.log.open("a") as log:
            process = subprocess.Popen([*self.enter, *sshd_command(), "-D", "-e", "-f", config],
                                       stdout=log, stderr=log, stdin=subprocess.DEVNULL)
        self.processes.append(process)
        deadline = time.monotonic() + 30
        while self.log.read_text()[logged:].count("Server listening on") < len(addresses):
            if process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise AssertionError(f"sshd did not start:\n{self.log.read_text()}")
            time.sleep(0.002)

    def signal(self, number):
        """Signals the server, its connections and their commands."""
        for process in self.processes:
            for pid in [process.pid, *descendants(process.pid)]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def stop(self):
        """Connections drop, and new ones are refused."""
        self.signal(signal.SIGKILL)
        while self.processes:
            self.processes.pop().wait()

    def restart(self, config=None):
        self.stop()
        self.config = self.config if config is None else config
        self.start()

    def change_host_key(self, kind="ed25519"):
        self.host_key = make_key(self.directory / "host_key", kind)
        self.restart()

    def close(self):
        self.stop()
        self.reservation.close()
        for agent in list(self.home.rglob("gpuprov-agent")):
            with contextlib.suppress(OSError):
                subprocess.run([agent, "stop", agent.parent], env=self.login_env, timeout=60)
        shutil.rmtree(self.directory, ignore_errors=True)


def main():
    """Each line of input is a JSON array of a method and its arguments, and gets one of output."""
    with Sshd(int(sys.argv[1]), sys.argv[2], directory=os.getcwd()) as sshd:
        while True:
            print(json.dumps(vars(sshd), default=str), flush=True)
            line = sys.stdin.readline()
            if not line:
                return
            method, *arguments = json.loads(line)
            getattr(sshd, method)(*arguments)


if __name__ == "__main__":
    main()
