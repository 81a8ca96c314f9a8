"""The peak memory of a node's supervisor, agent and worker together, while they copy a lot.

It needs 20 GiB and two million inodes in the temporary directory.
"""
import collections
import shutil
import time

from tests.bench.bench_copy import applied, assert_same, work_directories, write_random
from tests.bench.measure import peak_kib
from tests.support.workers import node_processes

LARGE_MIB = 10 * 1024
FILES = 1_000_000
LIMIT_MIB = 128


def write_many(top):
    for number in range(FILES):
        if number % 1000 == 0:
            folder = top / str(number // 1000)
            folder.mkdir(parents=True)
        (folder / f"file-{number}").write_text(str(number))


def copy_watched(user, nodes):
    """The peak on each node in MiB: the sum of its processes' high-water marks, as last seen."""
    peaks = [collections.Counter() for _ in nodes]
    deadline = time.monotonic() + 1800
    with user.start("cp", "--transport", "tcp", "pair/0:data", "pair/1:") as copy:
        while copy.poll() is None and time.monotonic() < deadline:
            for work, peak in zip(nodes, peaks):
                peak |= collections.Counter({pid: peak_kib(pid) for pid in node_processes(work)})
            time.sleep(0.1)
        copy.kill()
        assert copy.wait() == 0, copy.stderr.read()
    assert all(len(peak) == 3 for peak in peaks), "a supervisor, an agent and a worker were seen"
    return [sum(peak.values()) / 1024 for peak in peaks]


def measure_copy(report, what, write):
    with applied({"clusters": {"pair": {"provider": "local", "nodes": 2}}}) as user:
        nodes = work_directories(user)
        (nodes[0] / "data").mkdir()
        write(nodes[0] / "data")
        sender, receiver = copy_watched(user, nodes)
        assert_same(nodes[0] / "data", nodes[1] / "data")
        for work in nodes:
            shutil.rmtree(work / "data")
    report.add(f"An agent's peak memory, copying {what}",
               f"{sender:.0f} MiB sending, {receiver:.0f} MiB receiving", "", "",
               f"under {LIMIT_MIB} MiB", max(sender, receiver) < LIMIT_MIB)


def run(report):
    measure_copy(report, "10 GiB", lambda top: write_random(top / "large", LARGE_MIB))
    measure_copy(report, "a million files", write_many)
