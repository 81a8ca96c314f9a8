"""The acceptance suite, run on a Docker engine of the tests' own."""
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import unittest
import unittest.mock

from tests.acceptance.run import Project
from tests.support import docker
from tests.support.lifecycle import processes_in
from tests.support.program import ROOT, User, wait_until

engine = None


def setUpModule():
    global engine
    engine = docker.Engine()
    unittest.addModuleCleanup(engine.close)


class Acceptance(unittest.TestCase):
    def setUp(self):
        self.user = User()
        self.addCleanup(self.user.close)
        self.addCleanup(engine.clear)
        self.runs = self.user.directory / ".local/state/gpuprov-acceptance"
        self.user.env.update(DOCKER_HOST=engine.host, PROVIDER="docker", MAX_COST="1")

    @contextlib.contextmanager
    def start(self, cluster=(), **env):
        env = {**self.user.env, "CLUSTER": json.dumps({"image": docker.IMAGE, **dict(cluster)}), **env}
        with subprocess.Popen([sys.executable, ROOT / "tests/acceptance/run.py", "--program", User.program],
                              env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
            try:
                yield run
            finally:
                run.kill()

    def finish(self, run, status):
        printed = run.communicate(timeout=300)[0]
        self.assertEqual(run.returncode, status, printed)
        return printed

    def assert_clean(self):
        self.assertEqual((engine.leftovers(), list(self.runs.glob("*"))), ([], []))

    def test_every_check_passes_on_one_machine(self):
        with self.start(MAX_COST="3", MINUTES="50") as run:
            printed = self.finish(run, 0)
        self.assertIn("At most $1.5/h", printed)
        self.assertEqual(printed.count("\nok   "), 8, printed)
        self.assert_clean()

    def test_it_does_not_start_without_a_cap_or_with_a_bad_spec(self):
        for options, reason in [({"MAX_COST": ""}, "a cap in US dollars"), ({"MAX_COST": "0"}, "max-cost"),
                                ({"MAX_COST": "nan"}, "max-cost"), ({"cluster": {"nodes": 2}}, "nodes"),
                                ({"cluster": {"spot": True}}, "does not support `spot`")]:
            with self.subTest(options), self.start(**options) as run:
                self.assertIn(reason, self.finish(run, 1))
                self.assert_clean()

    def test_it_cleans_up_after_a_check_that_fails(self):
        with self.start({"setup": "exit 7"}) as run:
            self.assertIn("setup exited with status 7", self.finish(run, 2))
        self.assert_clean()

    def test_it_cleans_up_when_its_time_is_up(self):
        with self.start({"setup": "sleep 600"}, MINUTES="0.1") as run:
            self.assertIn("the time is up", self.finish(run, 2))
        self.assert_clean()

    def test_it_cleans_up_after_each_signal_however_often_it_comes(self):
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            with self.subTest(number), self.start({"setup": "sleep 600"}) as run:
                wait_until(engine.containers, "a container")
                if number == signal.SIGHUP:
                    run.stdout.close()
                wait_until(lambda: run.send_signal(number) or not any(self.runs.iterdir()), "the clean-up",
                           seconds=120, pause=0.2)
                self.assertIn(run.wait(60), (2, -number))
                self.assert_clean()

    def test_after_a_kill_the_printed_command_cleans_up_and_keeps_the_journal_until_it_has(self):
        with self.start({"setup": "sleep 600"}) as run:
            wait_until(engine.containers, "a container")
            run.kill()
            printed = self.finish(run, -signal.SIGKILL)
        wait_until(lambda: not processes_in(self.runs), "its children to end")
        command, = [shlex.split(line) for line in printed.splitlines() if "--clean" in line]

        def clean(**env):
            return subprocess.run(command, env={**self.user.env, **env}, text=True, capture_output=True,
                                  timeout=300)
        blind = clean(DOCKER_HOST=f"unix://{self.user.directory}/absent")
        self.assertEqual((blind.returncode, len(engine.containers())), (3, 1), blind)
        self.assertIn("MAY STILL BILL", blind.stdout)
        self.assertEqual(clean().returncode, 0)
        self.assert_clean()

    def test_its_last_look_sees_a_side_resource(self):
        self.user.write(json.dumps({"project": "demo", "owner": "demo", "clusters": {
            "dev": {"provider": "docker", "image": docker.IMAGE, "wait_for": "running"}}}))
        self.user.run("apply")
        engine.call("DELETE", f"/containers/{engine.containers()[0]['Id']}", force=1, v=1)
        with unittest.mock.patch.dict(os.environ, self.user.env, clear=True):
            left = Project(User.program, self.user.directory).survey()
        self.assertEqual([each["kind"] for each in left], ["leftover"])
