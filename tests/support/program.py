"""Runs the built programs as a user would, in a home of their own."""
import json
import os
import pathlib
import shutil
import subprocess
import tempfile
import textwrap
import time
import unittest

ROOT = pathlib.Path(__file__).resolve().parent.parent.parent
BUILD = pathlib.Path(os.environ.get("GPUPROV_BUILD", ROOT / "build"))
RIGS = pathlib.Path(os.environ.get("GPUPROV_RIGS", "/var/tmp/gpuprov-rigs"))


def need(condition, what):
    """Skips the test for want of something, or fails it where every rig must be there."""
    if condition:
        return
    if os.environ.get("GPUPROV_REQUIRE_RIGS") == "1":
        raise AssertionError(f"needs {what}")
    raise unittest.SkipTest(f"needs {what}")


def may_unshare():
    return subprocess.run(["unshare", "-Ur", "true"], stderr=subprocess.DEVNULL).returncode == 0


def wait_until(condition, what, seconds=30, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"timed out waiting for {what}")
        time.sleep(pause)
    return result


class User:
    """A scratch directory with its own HOME, state and gpuprov.yaml, and no credentials."""
    program = BUILD / "gpuprov"

    def __init__(self):
        self.directory = pathlib.Path(tempfile.mkdtemp(prefix="gpuprov-test-"))
        self.state = self.directory / "state"
        self.env = {
            "PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8", "G_SLICE": "always-malloc",
            "HOME": str(self.directory), "GPUPROV_HOME": str(self.state),
            "AWS_EC2_METADATA_DISABLED": "true", "DOCKER_HOST": f"unix://{self.directory}/no-engine",
        }

    def close(self):
        shutil.rmtree(self.directory, ignore_errors=True)

    def write(self, text, name="gpuprov.yaml"):
        (self.directory / name).write_text(textwrap.dedent(text))

    def start(self, *args, **options):
        """Starts gpuprov in the background, with no terminal."""
        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE,
                    "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
        return subprocess.Popen([self.program, *args], cwd=self.directory, env=self.env,
                                **{**defaults, **options})

    def run(self, *args, status=0, input="", seconds=120, **options):
        """Runs gpuprov and checks its exit status, unless that is None."""
        with self.start(*args, stdin=subprocess.PIPE, **options) as process:
            try:
                out, err = process.communicate(input, timeout=seconds)
            finally:
                process.kill()
        if status is not None and process.returncode != status:
            raise AssertionError(f"gpuprov {' '.join(map(str, args))} exited {process.returncode}, "
                                 f"not {status}\n{out}{err}")
        return subprocess.CompletedProcess(args, process.returncode, out, err)

    def json(self, *args, **options):
        return json.loads(self.run(*args, "--json", **options).stdout)

    def actions(self, *args, **options):
        """The plan, as (op, address) pairs."""
        return [(a["op"], a["address"]) for a in self.json("plan", *args, **options)["actions"]]

    def nodes(self, *args):
        """The status of each node, by address."""
        return {r["address"]: r for r in self.json("status", *args)["resources"]
                if r["kind"] == "node"}
