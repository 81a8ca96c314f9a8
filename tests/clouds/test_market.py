"""Prices and stock across vendors: `offers`, `doctor`, and the spec's fields that weigh them."""
import json
import sys
import threading
from unittest import mock

from tests.clouds import aws, rig, test_lambda, test_massedcompute
from tests.clouds.stub import Reply

RESTOCKED = ("A100 (80 GB SXM4)", 8, 1432, ["us-west-1"])


class Market(rig.CloudTest):
    """H100:8 is $21.60 and $24.80 at Massed Compute, $23.92 at Lambda and $55.04 at AWS."""

    def setUp(self):
        super().setUp()
        self.user.env["GPUPROV_AGENT"] = sys.executable  # It is only looked for.
        self.aws = self.open_account(aws.Aws)
        self.lambda_ = self.open_account(test_lambda.Lambda)
        self.massed = self.open_account(test_massedcompute.MassedCompute)
        self.write({"provider": "lambda", "gpus": "H100:8"})

    def assert_nothing_changed(self):
        self.assertFalse(self.user.state.exists())
        self.assertEqual([request.route for stub in self.stubs.values() for request, *_ in stub.exchanges
                          if request.method != "GET" and request.role != "list"], [])

    def lose_file(self):
        """AWS alone can be led to its stub with no file, so the others lose their keys."""
        (self.user.directory / "gpuprov.yaml").unlink()
        (self.user.directory / ".config/massed-compute/config.json").unlink()
        del self.user.env["LAMBDA_API_KEY"]

    def lose_aws(self):
        del self.user.env["AWS_ACCESS_KEY_ID"], self.user.env["AWS_SECRET_ACCESS_KEY"]

    def stall(self, stub):
        stub.intercept = lambda request, proceed: Reply(429, {}, {"Retry-After": 200})


class Offers(Market):
    def ask(self, *args, **options):
        return self.user.json("offers", "--timeout", "1m", *args, **options)

    def prices(self, *args):
        return [(offer["provider"], offer.get("hourly_cost")) for offer in self.ask(*args)["offers"]]

    def test_all_clouds_come_in_one_order_with_unknown_prices_last(self):
        offers = self.ask()["offers"]
        prices = [offer.get("hourly_cost") for offer in offers]
        self.assertEqual(prices, sorted(filter(None, prices)) + [None] * 4)
        self.assertEqual({offer["provider"] for offer in offers}, set(self.stubs))
        self.assertIn({"provider": "lambda", "region": "us-west-1", "instance_type": "gpu_8x_h100_sxm5",
                       "gpu": "H100-SXM", "gpu_count": 8, "gpu_memory_mib": 81920, "spot": False,
                       "stock": "yes", "hourly_cost": 23.92, "estimated": False}, offers)
        self.assertNotIn("cpu_4x_general", [offer["instance_type"] for offer in offers])
        self.assert_nothing_changed()

    def test_the_table(self):
        lines = self.user.run("offers", "H100:8", "H200:8", "--timeout", "1m").stdout.splitlines()
        self.assertEqual([" ".join(lines[index].split()) for index in (0, 1, 2, -1)], [
            "$/H $/GPU GPUS MEMORY STOCK SPOT PROVIDER REGION ZONE TYPE",
            "17.00 2.12 H100:8 80GiB yes yes massedcompute - - gpu_8x_h100_spot",
            "19.25 2.41 H100:8 80GiB unknown yes aws us-east-1 us-east-1a p5.48xlarge",
            "? ? H200:8 141GiB unknown no aws us-east-1 us-east-1b p5e.48xlarge"])

    def test_filters(self):
        for args, expected in {
            "H100:8 --spot": [("massedcompute", 17), ("aws", 19.25), ("aws", 19.25)],
            "H100:8 H200:8 --on-demand --max-price $21.60": [("massedcompute", 21.6)],
            "A100-80GB:8": [("massedcompute", 10.2), ("lambda", 14.32)],
            "A100:8 --in-stock": [("lambda", 10.32)],
            "H100:8 --provider lambda": [("lambda", 23.92)] * 2,
            "H100:8 --on-demand --region US-West-1 --region us-west-2": [("lambda", 23.92), ("aws", 55.04)],
            "B200:8": [],
        }.items():
            with self.subTest(args):
                self.assertEqual(self.prices(*args.split()), expected)
                self.assertNotIn("warning", self.user.printed[-1])

    def test_the_regions_of_the_specs_clusters_are_asked(self):
        self.write({"provider": "aws", "gpus": "A10G", "regions": ["us-west-2"]})
        self.assertEqual({offer["region"] for offer in self.ask("A10G")["offers"]}, {"us-west-2"})

    def test_bad_filters_are_refused_before_any_request(self):
        for args, message in {"H100:many": "gpus", "--max-price cheap": "US dollars", "--timeout 5": "5s",
                              "--provider lamda": "unknown provider `lamda`", "-f absent": "absent",
                              "--provider local": "none that sells"}.items():
            with self.subTest(args):
                self.assertIn(message, self.user.run("offers", *args.split(), status=1).stderr)
        self.assertEqual([stub.exchanges for stub in self.stubs.values()], [[]] * 3)

    def test_a_slow_and_a_failing_vendor_are_named_and_hold_nothing_up(self):
        self.stall(self.lambda_)
        self.aws.intercept = lambda request, proceed: self.aws.broken()
        answer = self.ask("H100:8")
        self.assertEqual({offer["provider"] for offer in answer["offers"]}, {"massedcompute"})
        self.assertEqual({each["name"]: each["state"] for each in answer["providers"]
                          if each["state"] != "not_configured"},
                         {"aws": "failed", "lambda": "late", "massedcompute": "answered"})
        self.assertIn("warning: lambda: no answer within 1m", self.user.printed[-1])
        self.assertRegex(self.user.printed[-1], "warning: aws: .*InternalError")
        self.assertLessEqual(self.user.clock.skipped_seconds(), 60)

    def test_a_request_that_hangs_is_given_up(self):
        over = threading.Event()
        self.addCleanup(over.set)
        self.lambda_.intercept = lambda request, proceed: over.wait(60) and Reply(500)
        done = self.user.run("offers", "--provider", "lambda", "--timeout", "100ms", status=1, seconds=30)
        self.assertIn("lambda: no answer within 100ms", done.stderr)

    def test_with_no_file_the_clouds_that_have_credentials_are_asked(self):
        self.lose_file()
        self.assertEqual(self.prices("A10G", "--spot"), [("aws", 0.41)] * 2)
        self.assertNotIn("warning", self.user.printed[-1])
        self.assertIn("set LAMBDA_API_KEY", self.user.run("offers", "--provider", "lambda", status=1).stderr)
        self.lose_aws()
        self.assertIn("no cloud is configured", self.user.run("offers", status=1).stderr)
        self.assert_nothing_changed()

    def test_credentials_that_cannot_be_read_are_not_taken_for_none(self):
        self.lose_file()
        self.user.env["AWS_PROFILE"] = "misspelt"
        self.assertIn("warning: aws: AWS profile misspelt", self.user.run("offers", status=1).stderr)

    def test_a_vendors_text_cannot_drive_the_terminal_or_forge_a_row(self):
        with mock.patch.dict(test_lambda.TYPES, {"a\x1b[2J\nb": ("Odd\x9b\tchip", 1, 1, ["x\ry"])}, True):
            table = self.user.run("offers", "--provider", "lambda", "--timeout", "1m").stdout
            offer, = self.ask("--provider", "lambda")["offers"]
        self.assertEqual([line.isprintable() for line in table.split("\n")], [True] * 3)
        self.assertEqual(offer["instance_type"], r"a\x1b[2J b")


class Doctor(Market):
    def examine(self, *args, status=0):
        answer = self.user.json("doctor", "--timeout", "1m", *args, status=status)
        self.assertEqual(answer["healthy"], status == 0)
        return {check["name"]: f"{check['state']}: {check['detail']}" for check in answer["checks"]}

    def test_a_sound_host_and_accounts(self):
        found = self.examine()
        for name in ("agent", "state", "journal", "spec", "lambda", "massedcompute", "local"):
            self.assertRegex(found[name], "^ok: ")
        self.assertEqual(found["aws"], f"ok: account {aws.ACCOUNT}")
        self.assertRegex(found["sandboxes"], "^(ok|warning): ")
        self.assertTrue(all(stub.exchanges for stub in self.stubs.values()))
        self.assertRegex(self.user.run("doctor", "--timeout", "1m").stdout, r"(?m)^aws +ok +account \d+$")
        self.assert_nothing_changed()

    def test_every_cloud_says_in_one_line_what_would_configure_it(self):
        self.lose_file()
        self.lose_aws()
        checks = [check for check in self.user.json("doctor")["checks"]
                  if check["kind"] == "provider" and check["name"] != "local"]
        self.assertLessEqual(set(self.stubs), {check["name"] for check in checks})
        for check in checks:
            self.assertRegex(f"{check['state']}: {check['detail']}",
                             r"\Anot_configured: .*(set [A-Z]+_|put .* in /|under `providers`).*\Z")
        self.assertEqual(self.aws.exchanges, [])

    def test_only_a_provider_that_the_file_uses_fails_it(self):
        self.user.env["AWS_SECRET_ACCESS_KEY"] = "wrong"
        self.stall(self.massed)
        found = self.examine()
        self.assertRegex(found["aws"], "^warning: .*AuthFailure.*renew its credentials")
        self.assertRegex(found["massedcompute"], "^warning: no answer within 1m")
        self.write({"provider": "lambda", "gpus": "H100:8", "fallbacks": [{"provider": "aws"}]})
        self.assertRegex(self.examine("-f", "gpuprov.yaml", status=1)["aws"], "^failed: ")
        self.lose_aws()
        self.assertRegex(self.examine(status=1)["aws"], "^failed: .*set AWS_ACCESS_KEY_ID")

    def test_with_no_file_any_refused_key_fails(self):
        self.lose_file()
        self.user.env["AWS_SECRET_ACCESS_KEY"] = "wrong"
        self.assertRegex(self.examine(status=1)["aws"], "^failed: .*AuthFailure")

    def test_all_faults_of_the_host_are_named_at_once(self):
        self.user.run("apply")
        journal, = self.user.state.glob("*.db")
        journal.write_bytes(b"not a database" * 100)
        self.user.env.update(GPUPROV_AGENT="absent", PATH=str(self.user.directory))
        self.user.write(json.dumps({
            "project": "p", "providers": {"rack": {"type": "ssh", "hosts": ["h.invalid"], "key_file": "lost"},
                                          **{name: stub.settings() for name, stub in self.stubs.items()}},
            "clusters": {"a": {"provider": "lambda", "gpus": "H100", "ssh": {"key_file": "gone"}},
                         "b": {"provider": "rack"}}}))
        found = self.examine(status=1)
        for name, pattern in {"agent": "failed: .*GPUPROV_AGENT", "journal": f"failed: .*{journal.name}",
                              "ssh": "warning: .*openssh-client", "spec": "(?s)failed: .*gone",
                              "rack": "failed: .*lost.*key_file", "lambda": "ok: "}.items():
            self.assertRegex(found[name], pattern)
        self.assertEqual(journal.read_bytes(), b"not a database" * 100)

    def test_a_state_directory_that_cannot_be_made(self):
        self.user.env["GPUPROV_HOME"] = str(self.user.directory / "gpuprov.yaml/state")
        self.assertRegex(self.examine(status=1)["state"], "^failed: .*GPUPROV_HOME")

    def test_a_file_that_does_not_read_fails_and_the_rest_is_still_checked(self):
        self.lose_file()
        found = self.examine("-f", "absent.yaml", status=1)
        self.assertRegex(found["spec"], "^failed: .*absent.yaml")
        self.assertRegex(found["aws"], "^ok: ")


class Choosing(Market):
    def declare(self, top=(), **fields):
        others = [{"provider": "lambda"}, {"provider": "massedcompute"}]
        self.write({"provider": "aws", "gpus": "H100:8", "fallbacks": others, **fields}, **dict(top))

    def apply(self, status=0, **fields):
        self.declare(**fields)
        return self.user.run("apply", status=status)

    def running(self):
        return {name: len(stub.live()) for name, stub in self.stubs.items() if stub.leftovers()}

    def test_cheapest_goes_by_price_across_vendors(self):
        self.declare(strategy="cheapest", nodes=2)
        self.assertEqual(self.user.json("plan")["hourly_cost"]["after"], 43.2)
        self.massed.first_offer_capacity = 1
        self.user.run("apply")
        self.assertEqual(self.running(), {"lambda": 2})
        self.assertEqual((set(self.massed.offers_asked), self.aws.offers_asked), ({"gpu_8x_h100"}, []))
        self.assertEqual(self.user.json("status")["hourly_cost"], 47.84)
        self.assertEqual(self.user.actions(), [])
        self.destroy()

    def test_cheapest_passes_over_what_is_sold_out_and_tries_an_unknown_price_last(self):
        self.lambda_.capacity = self.massed.capacity = 0
        self.apply(strategy="cheapest", gpus=["H200:8", "A100-80GB:8", "H100:8"])
        self.assertEqual([machine.offer[0] for machine in self.aws.machines], ["p5.48xlarge"])
        self.assertNotRegex(str(self.lambda_.offers_asked + self.massed.offers_asked), "(?i)a100")

    def test_cheapest_goes_on_without_a_vendor_that_is_down(self):
        self.massed.intercept = lambda request, proceed: self.massed.broken()
        self.apply(strategy="cheapest", status=None)
        self.assertEqual(self.running(), {"lambda": 1})

    def test_max_price_holds_through_every_fallback(self):
        self.massed.first_offer_capacity = 0
        report = self.apply(max_price=23, gpus=["H100:8", "H200:8"], status=2).stderr
        for reason in ("p5.48xlarge: $55.04/h is above max_price $23.00", "$23.92/h is above", "$24.80/h is",
                       "p5e.48xlarge: its price is unknown, and max_price is set", "No Availability"):
            self.assertIn(reason, report)
        self.assertEqual(self.running(), {})
        self.apply(max_price=23.92)
        self.assertEqual(self.running(), {"lambda": 1})

    def test_max_hourly_cost_holds_through_every_fallback(self):
        self.massed.first_offer_capacity = 1
        report = self.apply(top={"max_hourly_cost": 45}, nodes=2, gpus=["H100:8", "H200:8"], status=2).stderr
        for reason in ("would cost $110.08/h", "would cost $47.84/h", "would cost $49.60/h",
                       "its price is unknown, and max_hourly_cost is set"):
            self.assertIn(reason, report)
        self.assertEqual(self.running(), {})

    def test_max_hourly_cost_counts_what_runs_at_other_vendors(self):
        top = {"max_hourly_cost": 60}
        self.apply(top=top, placement="anywhere")
        self.assertIn("cost $76.64/h", self.apply(top=top, placement="anywhere", nodes=2, status=2).stderr)
        self.apply(top={"max_hourly_cost": 77}, placement="anywhere", nodes=2)
        self.assertEqual(self.running(), {"aws": 1, "massedcompute": 1})

    def test_an_unknown_spot_price_is_not_slipped_under_a_cap(self):
        self.assertIn("its price is unknown", self.apply(gpus="H200:8", spot=True, max_price=99, fallbacks=[],
                                                         status=2).stderr)
        self.assertEqual(self.aws.offers_asked, [])

    def after(self, seconds, stub, change):
        """Calls change() at the stub's first request once that long has passed."""
        due = stub.now() + seconds

        def watch(request, proceed):
            if stub.now() >= due:
                stub.intercept = None
                change()
            return proceed()
        stub.intercept = watch

    def test_waiting_lasts_its_duration_and_leaves_nothing(self):
        self.aws.capacity = self.lambda_.capacity = self.massed.capacity = 0
        began = self.aws.now()
        self.assertIn("no offer could give 1 node", self.apply(wait_for_capacity="6m", status=2).stderr)
        self.assertTrue(360 <= self.aws.now() - began and self.user.clock.skipped_seconds() < 480)
        for stub in self.stubs.values():
            self.assertGreaterEqual(stub.offers_asked.count(stub.offers_asked[0]), 3)
        self.assertEqual(self.running(), {})

    def test_waiting_takes_capacity_from_whichever_vendor_gets_it(self):
        self.aws.capacity = self.lambda_.capacity = self.massed.capacity = 0
        self.after(330, self.massed, lambda: setattr(self.massed, "capacity", 2))
        self.apply(wait_for_capacity="1h", nodes=2)
        self.assertEqual(self.running(), {"massedcompute": 2})

    def test_waiting_sees_stock_return(self):
        name = "gpu_8x_a100_80gb_sxm4"
        with mock.patch.dict(test_lambda.TYPES):
            self.after(300, self.lambda_,
                       lambda: test_lambda.TYPES.update({name: RESTOCKED}))
            self.apply(wait_for_capacity="1h", gpus="A100-80GB:8")
        self.assertEqual(self.lambda_.offers_asked, [(name, "us-west-1")])

    def test_waiting_sees_a_price_fall_under_the_cap(self):
        with mock.patch.dict(aws.TYPES):
            self.after(120, self.aws, lambda: aws.TYPES.update({"p5.48xlarge": (32, "55.04", "15")}))
            self.apply(wait_for_capacity="1h", spot="auto", max_price=16)
        self.assertEqual([machine.spot for machine in self.aws.machines], [True])

    def test_waiting_outlasts_a_vendor_that_is_down(self):
        due = self.lambda_.now() + 120
        self.lambda_.intercept = lambda request, proceed: (
            self.lambda_.broken() if self.lambda_.now() < due else proceed())
        self.apply(wait_for_capacity="1h", provider="lambda", fallbacks=[])
        self.assertEqual(self.running(), {"lambda": 1})

    def test_a_replacement_waits_too_and_the_old_node_stays_meanwhile(self):
        name, phases = "gpu_8x_a100_80gb_sxm4", []

        def restock():
            phases.extend(machine.phase for machine in self.lambda_.machines)
            test_lambda.TYPES[name] = RESTOCKED
        for order in ("create_first", "delete_first"):
            with self.subTest(order), mock.patch.dict(test_lambda.TYPES):
                self.apply(provider="lambda", fallbacks=[])
                self.after(120, self.lambda_, restock)
                self.declare(provider="lambda", fallbacks=[], gpus="A100-80GB:8", wait_for_capacity="1h",
                             replace=order)
                self.user.run("apply", "--yes")
                self.assertEqual(phases[-1], "running")
                self.assertEqual([machine.offer[0] for machine in self.lambda_.live()], [name])
                self.destroy()

    def test_the_lock_is_free_while_it_waits(self):
        self.declare(provider="lambda", fallbacks=[], gpus="A100-80GB:8", wait_for_capacity="1h")
        self.user.env["GPUPROV_TEST_SKIP_MAX_MS"] = "20000"
        with self.user.start("apply", "--json") as waiter:
            try:
                self.assertTrue(any(json.loads(line).get("to") == "waiting" for line in waiter.stdout))
                self.user.run("gc", "--lock-timeout", "15s")
                self.assertIsNone(waiter.poll())
            finally:
                waiter.kill()
