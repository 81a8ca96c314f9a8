"""What the acceptance suite asks of a vendor that has prices. Every create is refused."""
import json
import subprocess
import sys

from tests.clouds import test_lambda
from tests.clouds.rig import CloudTest
from tests.support.program import ROOT


class Test(CloudTest):
    def asked(self, **env):
        stub = self.open_account(test_lambda.Lambda)
        stub.capacity = 0
        env = {**self.user.env, "PROVIDER": stub.type, "SETTINGS": json.dumps(stub.settings()), **env}
        command = [sys.executable, ROOT / "tests/acceptance/run.py", "--program", self.user.program]
        done = subprocess.run(command, env=env, text=True, capture_output=True, timeout=120)
        self.assertIn(done.returncode, (1, 2), done)
        self.assertEqual(stub.leftovers(), [])
        return [name for name, _ in stub.offers_asked]

    def test_it_asks_for_the_cheapest_first_and_for_nothing_above_the_cap(self):
        self.assertEqual(self.asked(MAX_COST="11"), ["gpu_1x_h100_pcie", "gpu_8x_a100"])

    def test_a_longer_run_may_cost_less_an_hour(self):
        self.assertEqual(self.asked(MAX_COST="11", MINUTES="46"), ["gpu_1x_h100_pcie"])

    def test_the_cap_holds_for_gpus_that_are_named(self):
        self.assertEqual(self.asked(MAX_COST="11", GPUS="H100:8"), [])
