"""Ten thousand sandboxes come and go while the agent is killed again and again."""
import collections
import concurrent.futures
import hashlib
import http.client
import json
import os
import pathlib
import random
import signal
import subprocess
import sys
import threading
import time

from tests.support.program import need, wait_until
from tests.support.sandboxes import AgentTest, Connection

CYCLES = int(os.environ.get("GPUPROV_CHURN", 10000))
CLIENTS = 4
KEPT = 6
LIMITS = {"memory": "64MiB", "pids": 32}
SHAPES = [{"template": "box"}, {"template": "pooled"}, {"template": "box", "settings": LIMITS},
          {"template": "box", "settings": {**LIMITS, "command": ["sleep", "3600"]}}]


class ChurnTest(AgentTest):
    maxDiff = None

    def ask(self, verb, path, body=None):
        """Repeats a call until some agent answers it, as a client should."""
        def answered():
            connection = Connection(self.home / "api.sock")
            try:
                response = connection.ask(verb, path, body)
                answer = json.loads(response.read())
            except (OSError, http.client.HTTPException):
                return None
            finally:
                connection.close()
            self.assertIn(response.status, (200, 503), (verb, path, answer))
            return response.status == 200 and [answer]
        return wait_until(answered, f"{verb} {path}", seconds=120, pause=0.005)[0]

    def inventory(self):
        site = self.home / "sandboxes"
        place = "gpuprov-" + hashlib.sha256(bytes(site)).hexdigest()[:16]
        return {
            "processes": collections.Counter(
                each.read_text() for each in pathlib.Path("/proc").glob("[0-9]*/comm")),
            "mounts": pathlib.Path("/proc/self/mountinfo").read_text(),
            "cgroups": collections.Counter(
                path.partition(place)[0] for path, _, _ in os.walk("/sys/fs/cgroup") if place in path),
            "loops": [each for each in pathlib.Path("/sys/block").glob("loop*/loop/backing_file")
                      if str(site) in each.read_text()],
            "boxes": len(list(site.glob("boxes/*"))),
            "files": sorted(str(each) for depth in ("*", "*/*", "*/roots/*") for each in self.home.glob(depth)
                            if not each.name.startswith(("journal.db", "agent.log", "current"))),
        }

    def settled_inventory(self):
        """With the pool full, and the agent's helper process started."""
        self.ask("POST", "run", {"template": "box", "argv": ["true"]})
        wait_until(lambda: sum(each["warm"] for each in self.ask("GET", "templates")["templates"]) == 4,
                   "the pool to fill")
        time.sleep(0.5)
        return self.inventory()

    def cycle(self, number):
        dice, id = random.Random(number), f"job-{number}"
        shape = dice.choice(SHAPES) if number % 100 else {"template": "box", "settings": {"disk": "8MiB"}}
        self.assertEqual(self.ask("POST", "sandboxes", {**shape, "id": id})["state"], "running")
        if number % 10 == 0:
            script = f"touch /mark-{number}; ls / | grep mark"
            self.assertEqual(self.ask("POST", f"sandboxes/{id}/exec", {"script": script})["stdout"],
                             f"mark-{number}\n")
        if number % 50 == 0:
            self.ask("POST", "stop", {"ids": [id], "grace_ms": 0})
        self.ask("POST", "delete", {"ids": [id], "blocking": dice.random() < 0.5})

    def kill_until(self, ended):
        dice, kills = random.Random(1), 0
        while not ended.wait(dice.uniform(0.02, 0.5)):
            os.kill(self.agent_pid(), signal.SIGKILL)
            kills += 1
            self.agent("start", self.home)
        return kills

    def identities(self):
        """A process that is started again has another namespace and another start time."""
        script = "cat /kept; readlink /proc/self/ns/pid; cut -d' ' -f22 /proc/$(pidof sleep)/stat"
        return [self.ask("POST", f"sandboxes/kept-{number}/exec", {"script": script})["stdout"]
                for number in range(KEPT)]

    def churn(self):
        before_any = self.inventory()
        self.put_template()
        self.put_template("pooled", pool=4, defaults=LIMITS)
        for number in range(KEPT):
            self.create(f"kept-{number}", settings=SHAPES[-1]["settings"])
            self.shell(f"echo {number} >/kept", f"kept-{number}")
        before, identities, ended = self.settled_inventory(), self.identities(), threading.Event()
        self.assertTrue(before["cgroups"] and before["boxes"] == KEPT + 4, before)
        with concurrent.futures.ThreadPoolExecutor(CLIENTS + 1) as threads:
            kills = threads.submit(self.kill_until, ended)
            try:
                list(threads.map(self.cycle, range(CYCLES)))
            finally:
                ended.set()
        self.assertGreater(kills.result(), CYCLES // 200)
        wait_until(lambda: len(self.ask("GET", "sandboxes")["sandboxes"]) == KEPT, "the last deletes")
        self.assertEqual(self.identities(), identities)
        self.assertEqual(self.settled_inventory(), before)
        self.agent("stop", self.home)
        after = self.inventory()
        self.assertEqual((after["cgroups"], after["mounts"], after["files"]), ({}, before_any["mounts"], []))
        self.assertLess(after["processes"], before_any["processes"])
        print(f"{CYCLES} sandboxes, {kills.result()} kills")

    def test_nothing_is_left_and_nothing_is_lost(self):
        need(os.geteuid() == 0, "root")
        # In namespaces of its own, every process and mount is this test's. The shell reaps.
        done = subprocess.run(["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net",
                               "bash", "-c", '"$@"; exit', "bash", sys.executable, "-B", "-m", "unittest",
                               f"{__name__}.ChurnTest.churn"], capture_output=True, text=True, timeout=1100)
        self.assertEqual(done.returncode, 0, done.stderr)
        print(done.stdout, end="")
