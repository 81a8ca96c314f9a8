"""Timing whole commands."""
import dataclasses
import pathlib
import subprocess
import tempfile
import threading
import time

from tests.support.sshd import descendants


@dataclasses.dataclass(order=True)
class Run:
    seconds: float
    mib: float
    out: str


def peak_kib(pid):
    try:
        status = pathlib.Path(f"/proc/{pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0])
    except (OSError, IndexError):
        return 0


def measure(command, cwd, env, helpers=False):
    """Runs a command that must succeed. With `helpers`, memory counts its child processes too."""
    peaks, ended = [0], threading.Event()

    def sample():
        while not ended.wait(0.5):
            peaks.append(sum(map(peak_kib, descendants(process.pid))))

    with tempfile.NamedTemporaryFile("r") as usage:
        began = time.monotonic()
        process = subprocess.Popen(["/usr/bin/time", "-f", "%M", "-o", usage.name, *command], cwd=cwd,
                                   env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
                                   stderr=subprocess.PIPE, text=True)
        if helpers:
            threading.Thread(target=sample, daemon=True).start()
        out, err = process.communicate(timeout=1800)
        seconds = time.monotonic() - began
        ended.set()
        assert process.returncode == 0, f"{command} exited {process.returncode}\n{out}{err}"
        return Run(seconds, max(*peaks, int(usage.read())) / 1024, out)


def median(runs):
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]
