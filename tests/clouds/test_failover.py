"""From one vendor to another."""
from tests.clouds import rig, test_lambda, test_massedcompute


class Test(rig.CloudTest):
    def setUp(self):
        super().setUp()
        self.first = self.open_account(test_massedcompute.MassedCompute)
        self.second = self.open_account(test_lambda.Lambda)
        self.cluster = {"provider": "massedcompute", "gpus": "H100:8", "fallbacks": [{"provider": "lambda"}]}

    def test_four_nodes_leave_a_vendor_that_has_three(self):
        self.first.capacity = 3
        self.write({**self.cluster, "nodes": 4})
        self.user.run("apply")
        self.assertGreaterEqual(len(self.first.machines), 3)
        self.assertEqual(self.first.leftovers(), [])
        self.assertEqual([machine.phase for machine in self.second.machines], ["running"] * 4)
        self.assertEqual({node["provider"] for node in self.user.nodes().values()}, {"lambda"})
        self.destroy()

    def test_a_low_balance_skips_the_whole_vendor(self):
        self.first.intercept = lambda request, proceed: (
            test_massedcompute.error(400, "Insufficient Funds") if request.role == "create" else proceed())
        self.write(self.cluster)
        self.user.run("apply")
        self.assertEqual([call["error"] for call in self.user.calls("create")], ["balance", "none"])

    def test_a_quota_skips_only_its_region(self):
        self.second.intercept = lambda request, proceed: (
            test_lambda.error(400, "global/quota-exceeded")
            if request.role == "create" and "us-east-1" in request.text else proceed())
        self.write({"provider": "lambda", "gpus": ["H100:8", "A100:8"],
                    "regions": ["us-east-1", "us-west-1"]})
        self.user.run("apply")
        self.assertEqual([call["error"] for call in self.user.calls("create")], ["quota", "none"])
        self.assertEqual([node["region"] for node in self.user.nodes().values()], ["us-west-1"])

    def test_what_is_sold_out_is_not_asked_for(self):
        self.write({**self.cluster, "gpus": "A100-80GB:8"})
        self.user.run("apply", status=2)
        self.assertIn("it is out of stock", self.user.printed[-1])
        self.assertEqual(self.user.calls("prepare"), [])

    def test_the_harness_lets_no_request_out(self):
        self.first.settings = lambda: {"endpoint": self.first.url.replace("http:", "https:")}
        self.write(self.cluster)
        with self.assertRaisesRegex(AssertionError, "a request would leave the stubs"):
            self.user.run("plan")
