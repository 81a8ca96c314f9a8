"""Rents one machine on a real account, takes it through its life, and deletes it.

1. Nothing is made without a cap, or before the command that cleans up has been printed.
2. One machine serves every check. Its price for the whole run, in whole hours, fits under the cap.
3. However the checks end, the clean-up runs, and no signal but SIGKILL stops it.
4. The run's folder holds its journals, and goes only once the vendor lists nothing of its project.

Each option can also be given as a variable: --max-cost is MAX_COST.
"""
import argparse
import contextlib
import ctypes
import json
import math
import os
import pathlib
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import time

CLEANUP_MINUTES = 15
CLEANUP_ROUNDS = 3
ANY_GPU = "1.."
ENDINGS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGALRM
PR_SET_PDEATHSIG = 1
PASSED, REFUSED, FAILED, NOT_CLEAN = range(4)


class Failure(Exception):
    pass


def say(text):
    with contextlib.suppress(OSError):  # After a hang-up there is no terminal.
        os.write(sys.stdout.fileno(), f"{text}\n".encode())


def expect(actual, expected, what):
    if actual != expected:
        raise Failure(f"{what}: expected {expected!r}, found {actual!r}")


def ignore_endings():
    for number in ENDINGS:
        signal.signal(number, lambda *_: None)


def end_checks(number, frame):
    ignore_endings()
    raise Failure("the time is up" if number == signal.SIGALRM else signal.Signals(number).name)


class Project:
    """A spec with a name and an owner of its own, so that any journal can find what it made."""

    def __init__(self, program, folder):
        self.program, self.folder = program.resolve(), folder.resolve()
        self.spec_file = self.folder / "gpuprov.yaml"

    def cleanup_command(self):
        return shlex.join([sys.executable, os.path.abspath(__file__), "--program", str(self.program),
                           "--clean", str(self.folder)])

    @contextlib.contextmanager
    def start(self, *args, journal="journal", **options):
        """It gets no signal from the terminal, and does not outlive this program."""
        env = {**os.environ, "GPUPROV_HOME": str(self.folder / journal)}
        env.pop("GPUPROV_STATE", None)
        with subprocess.Popen(
                [self.program, *args], cwd=self.folder, env=env, text=True, errors="replace",
                stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True,
                preexec_fn=lambda: ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
                **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, *args, seconds=None, **options):
        with self.start(*args, stderr=subprocess.PIPE, **options) as process:
            try:
                out, err = process.communicate(timeout=seconds)
            except subprocess.TimeoutExpired:
                raise Failure(f"`gpuprov {args[0]}` did not end in {seconds} s") from None
        if process.returncode:
            raise Failure(f"`gpuprov {args[0]}` exited {process.returncode}:\n{out}{err}")
        return out

    def query(self, command, **options):
        return json.loads(self.run(command, "--json", "-f", self.spec_file, **options))

    def survey(self):
        """What the vendor lists, as a journal that knows nothing sees it."""
        shutil.rmtree(self.folder / "onlooker", ignore_errors=True)
        self.query("plan", journal="onlooker", seconds=300)  # Unlike status, it fails if it cannot see.
        resources = self.query("status", journal="onlooker", seconds=300)["resources"]
        return [each for each in resources if each["kind"] != "cluster"]

    def clean(self):
        for _ in range(CLEANUP_ROUNDS):
            try:
                self.run("destroy", "--yes", "-f", self.spec_file, "--lock-timeout", "1m",
                         seconds=CLEANUP_MINUTES * 60)
                expect(self.survey(), [], "left at the vendor")
            except Failure as failure:
                say(f"FAIL clean-up: {failure}")
                continue
            shutil.rmtree(self.folder)
            say("ok   nothing is left")
            return True
        say(f"SOMETHING MAY STILL BILL. The journal is kept; run this again:\n  {self.cleanup_command()}")
        return False


class Trial:
    def __init__(self, project, options):
        self.project, self.word, self.node = project, secrets.token_hex(8), None
        self.hourly = math.floor(
            options.max_cost / math.ceil((options.minutes + CLEANUP_MINUTES) / 60) * 1e4) / 1e4
        self.cluster = {"provider": options.provider, "strategy": "cheapest",
                        "ssh": {"key_file": str(project.folder / "key")}}
        self.spec = {"project": project.folder.name, "owner": project.folder.name,
                     "max_hourly_cost": self.hourly, "providers": {options.provider: options.settings},
                     "clusters": {"trial": self.cluster}}
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", project.folder / "key"],
                       check=True, timeout=60)
        self.cluster.update(options.cluster)
        if options.gpus or not self.accepts():
            self.cluster["gpus"] = options.gpus or ANY_GPU
        self.declare()
        project.run("validate")
        script = {"user_data": f"echo {self.word} >/var/tmp/accepted || echo {self.word} >/tmp/accepted"}
        if self.accepts(**script):
            self.cluster.update(script)
        self.can_stop = self.accepts(state="stopped")
        self.declare()

    def declare(self, **fields):
        draft = self.project.folder / "draft"
        draft.write_text(json.dumps({**self.spec, "clusters": {"trial": {**self.cluster, **fields}}}))
        draft.replace(self.project.spec_file)

    def accepts(self, **fields):
        self.declare(**fields)
        with self.project.start("validate", stderr=subprocess.DEVNULL) as process:
            process.communicate(timeout=60)
        return process.returncode == 0

    def shell(self, command):
        return self.project.run("exec", "trial", "--", command).strip()

    def assert_one_node(self, state, **options):
        nodes = [each for each in self.project.query("status", **options)["resources"]
                 if each["kind"] == "node"]
        self.node = self.node or (nodes and nodes[0]["instance_id"])
        expect([(each["instance_id"], each["state"]) for each in nodes], [(self.node, state)], "nodes")
        expect([each["instance_id"] for each in self.project.survey() if each["kind"] == "node"],
               [self.node], "machines at the vendor")

    def crash(self):
        """a run that is killed once it has created"""
        lines = []
        with self.project.start("apply", "--json", stderr=subprocess.STDOUT) as process:
            for line in process.stdout:
                lines.append(line)
                event = json.loads(line) if line.startswith("{") else {}
                if (event.get("address"), event.get("to")) == ("cluster/trial/0", "booting"):
                    return
        raise Failure("no machine was made:\n" + "".join(lines))

    def resume(self):
        """the next run brings up one machine"""
        self.project.run("apply")
        self.assert_one_node("ready")

    def ssh(self):
        """commands run over SSH"""
        expect(self.shell(f"echo {self.word} | tee kept"), self.word, "gpuprov exec")
        expect(self.project.run("ssh", "trial/0", "--", "cat kept").strip(), self.word, "gpuprov ssh")

    def boot_script(self):
        """the boot script ran"""
        if "user_data" not in self.cluster:
            return "the vendor has no user_data"
        for _ in range(60):
            if self.word in self.shell("cat /var/tmp/accepted /tmp/accepted 2>/dev/null; true"):
                return
            time.sleep(3)
        raise Failure("the boot script has left no trace")

    def reuse(self):
        """another apply changes nothing"""
        expect(self.project.query("plan")["actions"], [], "the plan")
        self.project.run("apply")
        self.assert_one_node("ready")

    def stop_and_start(self):
        """stop and start keep the machine and its files"""
        if not self.can_stop:
            return "the vendor has no `state: stopped`"
        for fields, state in ({"state": "stopped"}, "stopped"), ({}, "ready"):
            self.declare(**fields)
            self.project.run("apply")
            self.assert_one_node(state)
        expect(self.shell("cat kept"), self.word, "a file from before the stop")

    def adopt(self):
        """a run with no journal adopts the machine"""
        actions = [each["op"] for each in self.project.query("plan", journal="adopter")["actions"]]
        expect(set(actions) - {"update"}, {"adopt"}, "the plan")
        self.project.run("apply", journal="adopter")
        self.assert_one_node("ready", journal="adopter")

    def check(self):
        for step in (self.crash, self.resume, self.ssh, self.boot_script, self.reuse, self.stop_and_start,
                     self.adopt):
            skipped = step()
            say(f"skip {step.__doc__}: {skipped}" if skipped else f"ok   {step.__doc__}")


def positive(text):
    if not 0 < float(text) < 1e6:
        raise ValueError
    return float(text)


def mapping(text):
    return dict(json.loads(text))


def read_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, kind, default, doc in [
        ("PROVIDER", str, None, "the vendor to rent from"),
        ("MAX_COST", positive, None, "the most that the run may cost, in US dollars"),
        ("MINUTES", positive, 45, "how long the checks may take"),
        ("GPUS", str, None, "the GPUs to rent, in place of the cheapest"),
        ("CLUSTER", mapping, {}, "more fields of the cluster, as JSON"),
        ("SETTINGS", mapping, {}, "the provider's settings, as JSON"),
    ]:
        parser.add_argument("--" + name.lower().replace("_", "-"), type=kind, help=doc,
                            default=os.environ.get(name) or default)
    parser.add_argument("--program", type=pathlib.Path, required=True, help="the gpuprov to test")
    parser.add_argument("--clean", type=pathlib.Path, help="only clean up after the run in this folder")
    try:
        options = parser.parse_args()
    except SystemExit as ending:
        sys.exit(ending.code and REFUSED)
    if options.clean and not (options.clean.name.startswith("acceptance-")
                              and (options.clean / "gpuprov.yaml").exists()):
        sys.exit(f"error: {options.clean} is not the folder of a run, or has been cleaned up already")
    if not options.clean and not (options.provider and options.max_cost):
        sys.exit("error: this rents a real machine, so it needs a vendor and a cap in US dollars:\n"
                 "  make acceptance PROVIDER=lambda MAX_COST=3")
    if fixed := {"nodes", "protect", "state", "provider", "fallbacks", "ssh"} & set(options.cluster):
        sys.exit(f"error: CLUSTER cannot set {', '.join(sorted(fixed))}")
    return options


def main():
    options = read_options()
    if options.clean:
        ignore_endings()
        return PASSED if Project(options.program, options.clean).clean() else NOT_CLEAN
    state = pathlib.Path(os.environ.get("XDG_STATE_HOME") or pathlib.Path.home() / ".local/state")
    project = Project(options.program, state / "gpuprov-acceptance" / f"acceptance-{secrets.token_hex(4)}")
    project.folder.mkdir(0o700, parents=True)
    try:
        trial = Trial(project, options)
        say(project.run("plan", seconds=300))
    except (Failure, KeyboardInterrupt) as failure:
        shutil.rmtree(project.folder)
        sys.exit(f"error: nothing was made: {failure}")
    say(f"At most ${trial.hourly:g}/h, for {options.minutes:g} min and the clean-up. "
        f"If this is killed, run:\n  {project.cleanup_command()}")
    outcome = FAILED
    try:
        for number in ENDINGS:
            signal.signal(number, end_checks)
        signal.setitimer(signal.ITIMER_REAL, options.minutes * 60)
        try:
            trial.check()
        finally:
            ignore_endings()
        outcome = PASSED
    except Exception as failure:
        say(f"FAIL {failure if isinstance(failure, Failure) else repr(failure)}")
    say("Cleaning up.")
    return outcome if project.clean() else NOT_CLEAN


if __name__ == "__main__":
    sys.exit(main())
