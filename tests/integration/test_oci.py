"""Sandboxes under Debian's crun, runc and runsc."""
import os
import pathlib
import re
import shutil
import subprocess
import tempfile

from tests.e2e import test_sandbox_network
from tests.support.program import BUILD, need

SUITE = "tests/integration/oci_suite"
AS_USER = ["setpriv", "--reuid", "61235", "--regid", "61235", "--clear-groups"]


class Crun(test_sandbox_network.Enclosure):
    runtime = "crun"

    def setUp(self):
        need(os.geteuid() == 0 and shutil.which(self.runtime), f"root and {self.runtime}")

    def suite(self, *before, test=()):
        """Runs from a copy, since an ordinary user may not be able to reach the build."""
        with tempfile.TemporaryDirectory(prefix="gpuprov-test-") as name:
            copy = pathlib.Path(name)
            (copy / SUITE).parent.mkdir(parents=True)
            for program in "gpuprov-agent", SUITE:
                shutil.copy(BUILD / program, copy / program)
            for path in copy, *copy.rglob("*"):
                path.chmod(0o755)
            done = subprocess.run([*before, copy / SUITE, *test],
                                  env={**os.environ, "OCI_RUNTIME": self.runtime},
                                  stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
                                  errors="replace", timeout=600)
        self.assertEqual(done.returncode, 0, done.stdout)
        return re.findall(r"skipped '(.*)'", done.stdout)

    def test_the_contract_as_root(self):
        skipped = self.suite()
        need(not skipped, skipped)

    def test_the_contract_as_an_ordinary_user(self):
        skipped = [why for why in self.suite(*AS_USER) if "cannot make a cgroup" not in why]
        need(not skipped, skipped)

    def test_a_missing_tool_names_the_fix(self):
        hide = ["unshare", "--mount", "sh", "-ec",
                f'for each in $(which -a {self.runtime}); do mount --bind /dev/null $each; done; "$@"', "-"]
        (refusal,) = self.suite(*hide, test=["gives_its_status"])
        self.assertIn(f"{self.runtime} is not installed; run `sudo apt-get install {self.runtime}`", refusal)


class Runc(Crun):
    runtime = "runc"


class Runsc(Crun):
    runtime = "runsc"
