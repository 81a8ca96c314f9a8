"""Sandboxes beside crun and bubblewrap, which get our namespaces and our system-call filter."""
import base64
import contextlib
import ctypes
import json
import os
import pathlib
import socket
import statistics
import subprocess
import tempfile
import time

from tests.support.program import BUILD, RIGS, User, wait_until
from tests.support.sandboxes import AGENT, make_image
from tests.support.sshd import descendants

ROUNDS, RUNS = 12, 10
BATCH, IDLE = 200, 1000
POOL = 4
MEMORY_MIB, PIDS = 256, 64
LIMITS = {"memory": f"{MEMORY_MIB}MiB", "pids": PIDS}
CLONE_NEWNS = 0x20000
CRUNS = {"crun 1.27": RIGS / "crun/bin/crun", "crun 1.8": "/usr/bin/crun"}


def spawn(*command, files=(), env=None):
    """Runs a command that must succeed, with the least that Python can add to its time."""
    silence = [(os.POSIX_SPAWN_OPEN, fd, "/dev/null", os.O_RDWR, 0) for fd in (0, 1)]
    pid = os.posix_spawn(command[0], command, env or {}, file_actions=[*silence, *files])
    assert os.waitpid(pid, 0)[1] == 0, command


def timed(work):
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def medians(contenders):
    """Each is a function that gives one time. They take turns, since the machine's speed drifts."""
    times = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            time.sleep(0.05)
            times[name] += [contender() for _ in range(RUNS)]
    return {name: statistics.median(each) for name, each in times.items()}


def timers(works):
    return {name: (lambda work=work: timed(work)) for name, work in works.items()}


class Ours:
    def __init__(self, user, image):
        self.user = user
        template = {"cluster": "node", "image": str(image)}
        user.write(json.dumps({"project": "bench", "clusters": {"node": {"provider": "local"}}, "templates": {
            "plain": template, "limited": {**template, **LIMITS},
            "warm": {**template, **LIMITS, "pool": POOL}}}))
        user.run("apply")
        self.home = pathlib.Path(user.nodes()["cluster/node/0"]["directory"]).parent
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(self.home / "api.sock"))
        self.pid = int.from_bytes(self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4), "little")
        self.replies = self.socket.makefile("rb")

    def api(self, verb, path, **params):
        """http.client would take longer than some of these calls."""
        body = json.dumps(params) if params else ""
        self.socket.sendall(f"{verb} /v1/{path} HTTP/1.1\r\nHost: node\r\n"
                            f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
        head = b"".join(iter(self.replies.readline, b"\r\n")).lower()
        answer = json.loads(self.replies.read(int(head.partition(b"content-length:")[2].split()[0])))
        assert "error" not in answer and not answer.get("status"), answer
        return answer

    def agent(self, *words):
        spawn(AGENT, "sandbox", *words, env={"GPUPROV_AGENT_DIRECTORY": str(self.home)})

    def gpuprov(self, *words):
        spawn(BUILD / "gpuprov", "sandbox", *words, env=self.user.env)

    def both(self, *words):
        return {"the agent's command": lambda: self.agent(*words), "`gpuprov`": lambda: self.gpuprov(*words)}

    def create(self, template, **params):
        return self.api("POST", "sandboxes", template=template, **params)

    def true(self, id):
        self.api("POST", f"sandboxes/{id}/exec", argv=["/bin/true"])

    def delete_all(self):
        return self.api("POST", "delete", template="limited")["ids"]

    def await_pool(self):
        wait_until(lambda: any(each["warm"] == POOL for each in self.api("GET", "templates")["templates"]),
                   "the pool to fill", pause=0.01)


class Peers:
    """Their root is a read-only bind and their state is in memory, where ours are on disk."""

    def __init__(self, directory, image):
        self.directory, self.image = directory, image
        self.filter = directory / "filter"
        self.filter.write_bytes(subprocess.check_output([BUILD / "tests/bench/confinement", "filter"]))
        self.paths = json.loads(subprocess.check_output([BUILD / "tests/bench/confinement", "paths"]))
        for name in "proc", "dev", "tmp":
            (image / name).mkdir()
        self.true, self.idle = self.bundle("/bin/true"), self.bundle("/bin/sleep", "3600")

    def bundle(self, *args):
        ids = [{"containerID": 0, "hostID": 100000, "size": 65536}]
        bundle = self.directory / pathlib.Path(args[0]).name
        bundle.mkdir()
        (bundle / "config.json").write_text(json.dumps({
            "ociVersion": "1.0.2", "hostname": "sandbox", "root": {"path": str(self.image), "readonly": True},
            "process": {"args": args, "cwd": "/", "user": {"uid": 0, "gid": 0}, "env": ["PATH=/bin"],
                        "noNewPrivileges": True, "capabilities": {}},
            "annotations": {"run.oci.seccomp_bpf_data": base64.b64encode(self.filter.read_bytes()).decode()},
            "mounts": [{"destination": path, "type": kind, "source": kind, "options": options}
                       for path, kind, options in (
                           ("/proc", "proc", []), ("/dev", "tmpfs", []), ("/dev/shm", "tmpfs", []),
                           ("/dev/pts", "devpts", ["newinstance"]), ("/tmp", "tmpfs", []))],
            "linux": {**self.paths, "uidMappings": ids, "gidMappings": ids,
                      "namespaces": [{"type": kind} for kind in
                                     ("user", "mount", "pid", "network", "ipc", "uts", "cgroup")],
                      "resources": {"memory": {"limit": MEMORY_MIB << 20}, "pids": {"limit": PIDS}}}}))
        return bundle

    def crun(self, peer, *words):
        spawn(CRUNS[peer], "--root", self.directory / peer, *words)

    def each_crun(self, *words):
        return {peer: (lambda peer=peer: self.crun(peer, *(each or self.name(peer) for each in words)))
                for peer in CRUNS}

    def name(self, peer, number=""):
        return f"bench-{os.getpid()}-{peer.split()[1]}-{number}"

    def bubblewrap(self):
        spawn("/usr/bin/bwrap", "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--new-session",
              "--ro-bind", self.image, "/", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp",
              "--seccomp", "9", "/bin/true", files=[(os.POSIX_SPAWN_OPEN, 9, self.filter, os.O_RDONLY, 0)])


def report_rows(report, work, times, unit, targets):
    """A row for each of our interfaces against the quickest version of each peer."""
    for way in (name for name in times if not name.startswith(("crun", "bubblewrap"))):
        for peer, target in targets.items():
            best = min((name for name in times if name.startswith(peer)), key=times.get)
            report.ratio(f"{work}, by {way}", times[way], best, times[best], unit,
                         None if "gpuprov" in way else target)


def cold(report, ours, peers):
    def calls(template):
        id = ours.create(template)["id"]
        ours.true(id)
        ours.api("DELETE", f"sandboxes/{id}")

    def ways(template):
        return {"the API": lambda: calls(template), **ours.both("run", template, "--", "/bin/true")}

    crun = peers.each_crun("run", "-b", peers.true, None)
    report_rows(report, "Cold, with limits", medians(timers({**ways("limited"), **crun})), "ms", {"crun": 2})
    report_rows(report, "Cold, without", medians(timers({**ways("plain"), "bubblewrap": peers.bubblewrap})),
                "ms", {"bubblewrap": 1})


def warm(report, ours, peers):
    def claim(*steps):
        ours.await_pool()
        time_ms = timed(lambda: [step() for step in steps])
        assert ours.api("GET", "sandboxes/job")["boot"] == "pool"
        ours.api("DELETE", "sandboxes/job")
        return time_ms

    def after_pause(work):
        """Our runs follow a wait for the pool, and an idle processor is slow to wake."""
        time.sleep(0.01)
        return timed(work)

    create, execute = ours.both("create", "warm", "--id", "job"), ours.both("exec", "job", "--", "/bin/true")
    rivals = {"bubblewrap": peers.bubblewrap, **peers.each_crun("run", "-b", peers.true, None)}
    times = medians({
        "the API": lambda: claim(lambda: ours.create("warm", id="job"), lambda: ours.true("job")),
        **{way: (lambda way=way: claim(create[way], execute[way])) for way in create},
        **{name: (lambda work=work: after_pause(work)) for name, work in rivals.items()}})
    report_rows(report, "From a warm pool", times, "ms", {"bubblewrap": 2, "crun": 5})


def execs(report, ours, peers):
    ours.create("limited", id="job")
    with contextlib.ExitStack() as stack:
        for peer in CRUNS:
            peers.crun(peer, "run", "-d", "-b", peers.idle, peers.name(peer))
            stack.callback(peers.crun, peer, "delete", "-f", peers.name(peer))
            peers.crun(peer, "exec", peers.name(peer), "grep", "-q", "Seccomp:.2", "/proc/1/status")
        times = medians(timers({"the API": lambda: ours.true("job"),
                                **ours.both("exec", "job", "--", "/bin/true"),
                                **peers.each_crun("exec", None, "/bin/true")}))
    ours.delete_all()
    report_rows(report, "`exec`", times, "ms", {"crun": 4})


def batches(report, ours, peers):
    """One after another on every side, each sandbox running `sleep`, and each deleted by itself."""
    def by_api():
        for id in [ours.create("limited", settings={"command": sleep})["id"] for _ in range(BATCH)]:
            ours.api("DELETE", f"sandboxes/{id}")

    def by_command(command):
        for number in range(BATCH):
            command("create", "limited", "--id", f"job-{number}", "--", *sleep)
        for number in range(BATCH):
            command("delete", f"job-{number}")

    def by_crun(peer):
        with contextlib.ExitStack() as stack:
            for name in (peers.name(peer, number) for number in range(BATCH)):
                peers.crun(peer, "run", "-d", "-b", peers.idle, name)
                stack.callback(peers.crun, peer, "delete", "-f", name)

    sleep = ["/bin/sleep", "3600"]
    works = {"the API": by_api, "the agent's command": lambda: by_command(ours.agent),
             "`gpuprov`": lambda: by_command(ours.gpuprov),
             **{peer: (lambda peer=peer: by_crun(peer)) for peer in CRUNS}}
    rounds = [{name: timed(work) / 1000 for name, work in works.items()} for _ in range(3)]
    report_rows(report, f"Start {BATCH}, then delete {BATCH}",
                {name: statistics.median(each[name] for each in rounds) for name in works}, "s", {"crun": 3})


def charged_kib():
    """To this process's memory cgroup, under which the sandboxes have theirs."""
    places = dict(line.split(":", 2)[1:] for line in pathlib.Path("/proc/self/cgroup").read_text().split())
    usage = (f"memory{places['memory']}/memory.usage_in_bytes" if "memory" in places
             else f"{places[''][1:]}/memory.current")
    return int(pathlib.Path("/sys/fs/cgroup", usage).read_text()) / 1024


def used_kib():
    """Once what can be dropped has been. The kernel charges some of its own memory to no cgroup."""
    time.sleep(3)
    os.sync()
    for _ in range(2):
        pathlib.Path("/proc/sys/vm/drop_caches").write_text("3")
    fields = dict(line.split()[:2] for line in pathlib.Path("/proc/meminfo").read_text().splitlines())
    kinds = "AnonPages", "Shmem", "Slab", "KernelStack", "PageTables", "Percpu"
    return {"by cgroup": charged_kib(), "of the machine": sum(int(fields[name + ":"]) for name in kinds)}


def cpu_ns(pid):
    return sum(int(task.read_text().split()[0]) for each in descendants(pid)
               for task in pathlib.Path(f"/proc/{each}/task").glob("*/schedstat"))


def idle(report, ours):
    def call_times():
        return medians(timers({"`exec`": lambda: ours.true("job"),
                               "a lookup": lambda: ours.api("GET", "sandboxes/job"),
                               "a cold run": lambda: ours.api("POST", "run", template="limited",
                                                              argv=["/bin/true"])}))

    for id in ["job", *(f"idle-{number}" for number in range(9))]:
        ours.create("limited", id=id)
    few, before = call_times(), used_kib()
    for _ in range(IDLE - 10):
        ours.create("limited")
    for way, after in used_kib().items():
        kib = (after - before[way]) / (IDLE - 10)
        report.add(f"{IDLE:,} idle: memory {way}", f"{kib:.0f} KiB each", "", "", "Under 500 KiB", kib < 500)
    time.sleep(20)
    before = cpu_ns(ours.pid)
    time.sleep(10)
    spent_ms = (cpu_ns(ours.pid) - before) / 1e6
    report.add(f"{IDLE:,} idle: processor time in 10 s", f"{spent_ms:.1f} ms", "", "", "None", spent_ms < 1)
    for call, many in call_times().items():
        report.add(f"{IDLE:,} idle: {call}", f"{many:.3g} ms", f"With 10: {few[call]:.3g} ms",
                   f"{few[call] / many:.2f}x", "0.9x", few[call] / many >= 0.9)
    assert len(ours.delete_all()) == IDLE


def hide_hybrid_cgroups():
    """crun refuses a machine that mounts both versions."""
    if os.path.ismount("/sys/fs/cgroup/unified"):
        assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["umount", "/sys/fs/cgroup/unified"], check=True)


def run(report):
    hide_hybrid_cgroups()
    user = User()
    user.directory.chmod(0o755)
    try:
        ours = Ours(user, make_image(user.directory / "ours"))
        with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
            os.chmod(memory, 0o755)
            peers = Peers(pathlib.Path(memory), make_image(user.directory / "theirs"))
            for part in cold, warm, execs, batches:
                part(report, ours, peers)
        idle(report, ours)
    finally:
        user.run("destroy", "--yes")
        user.close()
