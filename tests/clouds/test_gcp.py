"""Google Compute Engine."""
import json

from tests.clouds import suite, tokens
from tests.clouds.gcp_stub import EMAIL, PROJECT, Gcp, error, failure
from tests.clouds.stub import HANG_UP, SECRET, Reply


def failed(code, message="Failed."):
    return Reply(200, {"name": "operation-x", "status": "DONE", "error": failure(code, message)})


class Test(suite.Suite):
    stub_class = Gcp
    samples = {"regions": ["us-central1"], "zones": ["us-central1-a"]}
    errors = [
        (failed("ZONE_RESOURCE_POOL_EXHAUSTED"), "capacity"),
        (failed("ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS"), "capacity"),
        (failed("QUOTA_EXCEEDED", "Quota 'NVIDIA_H100_GPUS' exceeded."), "quota"),
        (failed("QUOTA_EXCEEDED", "Quota 'GPUS_ALL_REGIONS' exceeded."), "balance"),
        (failed("RESOURCE_OPERATION_RATE_EXCEEDED"), "unavailable"),
        (error(403, "quotaExceeded"), "quota"),
        (error(403, "forbidden"), "credentials"),
        (error(400, "invalid"), "invalid"),
        (error(404, "notFound"), "unavailable"),
        (error(409, "alreadyExists"), "outcome_unknown"),
    ]
    offers = [
        # 8 GPUs at 10, 208 cores at 0.025, 1872 GiB at 0.002 and 6000 GiB of SSD at 0.073 a month.
        ({"gpus": "H100:8"}, [{"zone": "us-central1-a", "region": "us-central1", "price_microusd": 89544000},
                              {"zone": "us-central1-b"}, {"zone": "europe-west4-a", "price_microusd": -1}]),
        ({"gpus": "B200:8", "spot": "auto"}, [{"spot": True, "price_microusd": 39600000}]),
        ({"gpus": "B200:8", "reservation": "block", "zones": ["us-central1-b"]}, [{"spot": None}]),
        ({"gpus": "H100:1"}, []),
        ({"gpus": "H100:8", "fabric": "rdma"}, []),
        ({"gpus": "T4:1"}, [{"instance_type": "n1-standard-8", "zone": "us-central1-a"}]),
        ({"instance_type": "n1-standard-8"}, [{"gpu": None}, {"gpu": None}]),
        ({"gpus": "H100:8", "volumes": {"datasets": "/data"}}, [{"zone": "us-central1-b"}]),
    ]
    instance = {"region": "us-central1", "zone": "us-central1-a", "gpu": "H100", "gpu_count": 8,
                "instance_type": "a3-highgpu-8g"}

    def logins(self):
        return [request.route for request, *_ in self.stub.exchanges if request.role == "login"]

    def test_a_create_that_is_not_listed_is_repeated_with_its_key(self):
        self.stub.lag_seconds = self.stub.boot_seconds = 400
        self.disturb("create", lambda proceed: proceed() and HANG_UP)
        self.apply()
        keys = [request.query["requestId"] for request, *_ in self.stub.exchanges if request.role == "create"]
        self.assertEqual((keys, self.phases()), ([keys[0]] * 2, ["running"]))

    def test_a_refused_poll_is_not_a_refused_create(self):
        self.stub.intercept = lambda request, proceed: (
            error(403, "forbidden") if "/zones/" in request.path and "/operations/" in request.path
            else proceed())
        self.apply()
        self.assertEqual((self.user.calls("create")[0]["error"], self.phases()),
                         ("outcome_unknown", ["running"]))

    def test_an_unreachable_zone_fails_the_listing(self):
        self.apply()
        self.stub.unreachable = "us-central1-a"
        self.assertIn("us-central1-a", self.apply("--yes", status=2).stderr)
        self.assertEqual(self.phases(), ["running"])

    def test_a_node_that_lost_its_labels_is_kept(self):
        self.apply(protect=True)
        self.stub.machines[0].labels = {}
        self.apply(protect=True)
        machine, = self.stub.machines
        self.assertIn("gpuprov-project", machine.labels)

    def test_a_copy_that_has_a_nodes_labels_is_not_ours(self):
        self.apply()
        node, = self.stub.machines
        copy = self.stub.rent(node.offer, body={**node.body, "name": "experiment"}, labels=node.labels)
        copy.created -= 60
        copy.enter("running")
        self.assertEqual(self.user.actions(), [])
        self.user.run("destroy", "--yes")
        self.apply()
        self.assertEqual(self.phases(), ["gone", "running", "running"])

    def test_the_networks_default_rules_open_nothing_and_an_edit_is_undone(self):
        ssh = {"from": ["198.51.100.0/24"]}
        self.apply(ssh=ssh)
        machine, = self.stub.machines
        self.assertFalse(self.stub.admits(machine, 22, "0.0.0.0/0"))
        self.assertTrue(any(self.stub.admits(machine, 29500, tag) for tag in machine.tags))
        for rule in self.stub.side("firewalls").values():
            if "allowed" in rule and "sourceRanges" in rule:
                rule["sourceRanges"].append("0.0.0.0/0")
        self.apply(ssh=ssh)
        self.assertFalse(self.stub.admits(machine, 22, "0.0.0.0/0"))
        self.assertTrue(self.stub.admits(machine, 22, ssh["from"][0]))

    def test_a_fabric_is_made_once_and_deleted(self):
        fields = {"gpus": "B200:8", "fabric": "rdma", "reservation": "block", "zones": ["us-central1-b"]}
        self.apply(**fields)
        made = self.stub.leftovers()
        self.apply(nodes=2, **fields)
        self.assertEqual(self.user.actions(), [])
        self.assertEqual(len(self.stub.leftovers()), len(made) + 1)
        for machine in self.stub.machines:
            self.assertEqual([nic["nicType"] for nic in machine.body["networkInterfaces"]],
                             ["GVNIC"] * 2 + ["MRDMA"] * 8)
            self.assertEqual(machine.body["reservationAffinity"]["values"], ["block"])
        self.destroy()

    def test_choices_arrive_and_are_read_back(self):
        fields = {"gpus": "T4:1", "regions": ["us-central1"], "subnet": "lab", "disk": "300GiB",
                  "image": "family/mine", "instance_profile": EMAIL, "ssh": {"address": "private"}}
        self.apply(**fields)
        body = self.stub.machines[0].body
        self.assert_has(body["disks"][0]["initializeParams"],
                        {"diskSizeGb": "300", "sourceImage": "global/images/family/mine"})
        self.assertEqual(body["guestAccelerators"][0]["acceleratorCount"], 1)
        self.assertNotIn("accessConfigs", body["networkInterfaces"][0])
        self.assertTrue(self.stub.admits(self.stub.machines[0], 22, "0.0.0.0/0"))
        self.user.lose_journal()
        self.apply("--adopt", **fields)
        self.assertEqual((self.user.actions(), self.phases()), ([], ["running"]))
        self.destroy()

    def test_prices_are_unknown_without_the_billing_api(self):
        self.stub.intercept = lambda request, proceed: (
            error(403, "accessNotConfigured") if request.path.endswith("/skus") else proceed())
        self.apply()
        self.assertEqual({offer["price_microusd"] for offer in self.user.calls("offers")[0]["offers"]}, {-1})

    def test_what_cannot_work_is_refused(self):
        for fields, message in [({"reservation": "block"}, "needs `zones`"),
                                ({"subnet": "lab"}, "needs `regions` or `zones`"),
                                ({"volumes": {"a OR b": "/data"}}, "not the name of"),
                                ({"labels": {"Team": "x"}}, "to match")]:
            self.assertIn(message, self.apply(status=1, **fields).stderr)
        self.assertEqual(self.stub.exchanges, [])

    def test_a_token_is_renewed(self):
        self.stub.token_seconds, self.stub.delete_seconds = 310, 60
        self.apply()
        self.assertGreater(len(self.logins()), 1)

    def test_another_key_is_refused(self):
        self.user.write(json.dumps({**self.stub.key_file(), "private_key": tokens.rsa_key("other")[0]}),
                        "gcp.json")
        self.assertIn("gave no token", self.apply(status=2).stderr)
        self.assertEqual({request.role for request, *_ in self.stub.exchanges}, {"login"})

    def test_a_user_logs_in_by_the_files_of_gcloud(self):
        del self.user.env["GOOGLE_APPLICATION_CREDENTIALS"]
        self.assertIn("set GOOGLE_APPLICATION_CREDENTIALS", self.apply(status=2).stderr)
        (self.user.directory / ".config/gcloud/configurations").mkdir(parents=True)
        self.user.write(json.dumps({"type": "authorized_user", "client_id": "client", "client_secret": SECRET,
                                    "refresh_token": SECRET, "quota_project_id": "payer"}),
                        ".config/gcloud/application_default_credentials.json")
        self.assertIn("set GOOGLE_CLOUD_PROJECT", self.apply(status=2).stderr)
        self.user.write("work\n", ".config/gcloud/active_config")
        self.user.write(f"[core]\nproject = {PROJECT}\n", ".config/gcloud/configurations/config_work")
        self.apply()
        self.assertEqual(self.stub.exchanges[-1][0].headers["x-goog-user-project"], "payer")

    def test_other_kinds_of_credentials_go_through_gcloud(self):
        self.user.write(json.dumps({"type": "external_account"}), "gcp.json")
        self.user.env["GOOGLE_CLOUD_PROJECT"] = PROJECT
        program = tokens.install_program(self.user, "gcloud", "auth application-default print-access-token")
        self.apply()
        program.write_text("#!/bin/sh\nexit 1\n")
        self.assertIn("gave no token", self.apply(status=2).stderr)
        self.user.env["GOOGLE_OAUTH_ACCESS_TOKEN"] = SECRET
        self.apply()
        self.assertEqual(self.logins(), [])

    def test_the_metadata_server_is_asked_where_it_is_named(self):
        del self.user.env["GOOGLE_APPLICATION_CREDENTIALS"]
        self.user.env["GCE_METADATA_HOST"] = self.stub.url.removeprefix("http://")
        self.apply()
        self.assertEqual({route.split("/")[1] for route in self.logins()}, {"computeMetadata"})
