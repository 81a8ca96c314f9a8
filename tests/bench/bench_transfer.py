"""The transfer engine beside ucx_perftest and a bare socket, on loopback and on shared memory.

Every figure is the median of several short trials, taken in turn with those it is compared to.
"""
import contextlib
import functools
import pathlib
import socket
import statistics
import subprocess
import time
from typing import Callable, Iterator

from tests.bench.report import Report
from tests.support.program import BUILD, RIGS, wait_until

KIB, MIB = 1 << 10, 1 << 20
TRIALS_MAX = 9
COMPARISON_SECONDS = 7  # After which a slow machine makes do with three trials.
TRIAL_SECONDS = 0.1
UCX_PORT = 13337


def size_text(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


def ours(way: str, pattern: str, block: int, blocks: int) -> float:
    """GB/s, or for pingpong the median in microseconds."""
    command = [BUILD / "tests/bench/transfer_driver", way, pattern, block, blocks, TRIAL_SECONDS]
    value = float(subprocess.check_output(list(map(str, command)), timeout=60))
    return value if pattern == "pingpong" else value / 1e9


def ucx_listens() -> bool:
    return f":{UCX_PORT:04X} 00000000:0000 0A" in pathlib.Path("/proc/net/tcp").read_text()


def ucx(transports: str, test: str, block: int, count: int) -> float:
    """GB/s, or for a latency test the median in microseconds."""
    program = [str(RIGS / "transfer/bin/ucx_perftest"), "-p", str(UCX_PORT)]
    env = {"UCX_NET_DEVICES": "lo", "UCX_TLS": transports}
    with subprocess.Popen([*program, "-c", "0"], env=env, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(ucx_listens, "ucx_perftest to listen")
            output = subprocess.check_output(
                [*program, "127.0.0.1", "-c", "1", "-f", "-v", "-t", test, "-s", str(block),
                 "-n", str(count), "-w", str(count // 5)], env=env, text=True, timeout=60)
        finally:
            server.kill()
    columns = output.splitlines()[-1].split(",")
    return float(columns[1]) if test.endswith("lat") else float(columns[5]) * MIB / 1e9


def medians(*trials: Callable[[], float]) -> list[float]:
    deadline = time.monotonic() + COMPARISON_SECONDS
    rounds: list[list[float]] = []
    while len(rounds) < (TRIALS_MAX if time.monotonic() < deadline else 3):
        # Each goes first in its turn, since a busy host slows whatever follows a spell of work.
        first = len(rounds) % len(trials)
        values = {each: each() for each in trials[first:] + trials[:first]}
        rounds.append([values[each] for each in trials])
    return [statistics.median(values) for values in zip(*rounds)]


def congestion_control() -> str:
    """What a connection gets on loopback when it does not choose."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            name = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
    return name.rstrip(b"\0").decode()


@contextlib.contextmanager
def loopback_on_cubic() -> Iterator[None]:
    """UCX has no setting for it, but the namespace's own route does."""
    route = ("ip route change local 127.0.0.1 dev lo table local proto kernel scope host "
             "src 127.0.0.1").split()
    subprocess.run([*route, "congctl", "cubic"], check=True)
    try:
        yield
    finally:
        subprocess.run(route, check=True)


def trial(function: Callable[..., float], *arguments: object) -> Callable[[], float]:
    return functools.partial(function, *arguments)


def measure_tcp(report: Report) -> None:
    rate = functools.partial(report.ratio, unit="GB/s", higher_is_better=True)
    plain, tls, plain_single, tls_single, put = medians(
        *(trial(ours, way, pattern, 4 * KIB, 128)
          for pattern in ("overlapped", "scattered") for way in ("tcp", "tls")),
        trial(ucx, "tcp", "ucp_put_bw", 4 * KIB, 15000))
    rate("TCP, unencrypted, 4 KiB x 128", plain, "UCX put", put, times=5)
    rate("TCP with TLS, 4 KiB x 128", tls, "UCX put, unencrypted", put, times=2)
    rate("TCP, unencrypted, 4 KiB x 128, one batch at a time", plain_single, "UCX put", put)
    rate("TCP with TLS, 4 KiB x 128, one batch at a time", tls_single, "UCX put, unencrypted", put)
    for block, blocks in (64 * KIB, 32), (MIB, 16), (16 * MIB, 1):
        plain, put, bare = medians(trial(ours, "tcp", "scattered", block, blocks),
                                   trial(ucx, "tcp", "ucp_put_bw", block, 400 * MIB // block),
                                   trial(ours, "socket", "scattered", block, blocks))
        work = f"TCP, unencrypted, {size_text(block)} x {blocks}"
        rate(work, plain, "UCX put", put, times=1.5)
        rate(work, plain, "bare socket", bare, times=0.85)
    plain, bare = medians(trial(ours, "tcp", "scattered", 64 * KIB, 1),
                          trial(ours, "socket", "scattered", 64 * KIB, 1))
    rate("TCP, unencrypted, 64 KiB, one at a time", plain, "bare socket", bare)
    plain, tls, put, tagged = medians(trial(ours, "tcp", "pingpong", 8, 1),
                                      trial(ours, "tls", "pingpong", 8, 1),
                                      trial(ucx, "tcp", "ucp_put_lat", 8, 3000),
                                      trial(ucx, "tcp", "tag_lat", 8, 6000))
    report.ratio("TCP, unencrypted, 8 bytes, one way", plain, "UCX put", put, "us", times=1)
    report.ratio("TCP, unencrypted, 8 bytes, one way", plain, "UCX tagged", tagged, "us", times=1)
    report.ratio("TCP with TLS, 8 bytes, one way", tls, "UCX put, unencrypted", put, "us")


def measure_shm(report: Report) -> None:
    rate = functools.partial(report.ratio, unit="GB/s", higher_is_better=True)
    for block, blocks, count in (64 * KIB, 32, 80000), (MIB, 4, 3000), (16 * MIB, 1, 80):
        mapped, put, bound = medians(trial(ours, "shm", "repeated", block, blocks),
                                     trial(ucx, "posix,self", "ucp_put_bw", block, count),
                                     trial(ours, "memcpy", "repeated", block, blocks))
        work = f"shm, {size_text(block)} x {blocks}"
        rate(work, mapped, "UCX put", put, times=1)
        rate(work, mapped, "memcpy", bound)
    mapped, bound = medians(trial(ours, "shm", "scattered", 64 * KIB, 32),
                            trial(ours, "memcpy", "scattered", 64 * KIB, 32))
    rate("shm, 64 KiB x 32, scattered", mapped, "memcpy", bound)


def run(report: Report) -> None:
    with loopback_on_cubic():
        report.note(f"TCP rows: gpuprov and the bare socket on cubic, UCX on {congestion_control()}"
                    ". UCX streams from one buffer. gpuprov writes scattered blocks, with two "
                    "batches under way at 4 KiB and otherwise one, like the bare socket. Each end "
                    "is pinned to a processor. Latencies are medians.")
        measure_tcp(report)
    report.note("shm rows: both sides copy one block again and again, unmerged, since "
                "ucx_perftest cannot scatter and the size of the working set decides the speed. "
                "memcpy bounds both. UCX's idle end spins, which slows it where processors share "
                "a core.")
    measure_shm(report)
