"""Nebius AI Cloud."""
import base64
import json
import re

from tests.clouds import suite, tokens
from tests.clouds.nebius_stub import ACCOUNT, NORTH, WEST, Nebius, error, status
from tests.clouds.stub import HANG_UP, SECRET, Reply


def failed(*why):
    return Reply(200, {"id": "operation-x", "resourceId": "computeinstance-x", "status": status(*why)})


class Test(suite.Suite):
    stub_class = Nebius
    lacks = {"zones"}
    errors = [
        (failed(8, "notEnoughResources"), "capacity"),
        (failed(9, None, "Not enough resources"), "capacity"),
        (error(8, "notEnoughResources"), "capacity"),
        (error(8, "quotaFailure"), "quota"),
        (error(8, None, "Quota limit exceeded."), "quota"),
        (failed(8, "quotaFailure"), "quota"),
        (error(3, "badRequest"), "invalid"),
        (error(5, "resourceNotFound"), "unavailable"),
        (error(6, "resourceAlreadyExists"), "outcome_unknown"),
        (error(7, "permissionDenied"), "credentials"),
    ]
    offers = [
        ({"gpus": "H100:8"}, [{"region": "eu-north1", "zone": None, "price_microusd": 23600000,
                               "instance_type": "gpu-h100-sxm/8gpu-128vcpu-1600gb", "stock": suite.IN_STOCK},
                              {"region": "eu-west1"}]),
        ({"gpus": "H100:1", "spot": True, "regions": ["eu-west1"]},
         [{"price_microusd": 1475000, "stock": None}]),
        ({"gpus": "H100:8", "fabric": "rdma"}, [{"zone": "fabric-2"}, {"zone": "fabric-5"}]),
        ({"gpus": "H100:1", "fabric": "rdma"}, []),
        ({"gpus": "B200:8", "spot": "auto"}, [{"spot": None, "stock": suite.SOLD_OUT}]),
        ({"gpus": "B200:8", "reservation": "block"}, [{"stock": None}]),
        ({"gpus": "96GB+"}, [{"gpu": "RTXPRO6000"}]),
        ({"gpus": "H100:8", "volumes": {"datasets": "/data"}}, [{"region": "eu-west1"}]),
    ]
    instance = {"region": "eu-north1", "gpu": "H100-SXM", "gpu_count": 8,
                "instance_type": "gpu-h100-sxm/8gpu-128vcpu-1600gb"}

    def configure(self, **more):
        self.stub.settings = lambda: {**Nebius.settings(self.stub), **more}

    def test_a_create_that_is_not_listed_is_repeated_with_its_key(self):
        self.stub.lag_seconds = self.stub.boot_seconds = 200
        self.disturb("create", lambda proceed: proceed() and HANG_UP)
        self.apply()
        keys = [request.headers["X-Idempotency-Key"] for request, *_ in self.stub.exchanges
                if request.role == "create"]
        self.assertEqual((keys, self.phases()), ([keys[0]] * 2, ["running"]))

    def test_what_a_failed_create_leaves_is_deleted(self):
        self.stub.failed_creates_stay, self.stub.first_offer_capacity = True, 0
        self.apply()
        self.assertEqual(self.phases(), ["gone", "running"])

    def test_a_new_node_that_passes_through_stopped_is_not_given_up(self):
        self.stub.boot_seconds = 100
        self.disturb("create", lambda proceed: proceed() and HANG_UP)
        self.apply(spot=True)
        self.assertEqual(self.phases(), ["running"])

    def test_a_preempted_node_that_cannot_start_is_replaced(self):
        self.apply(spot=True)
        self.stub.preempt(self.stub.machines[0])
        self.stub.first_offer_capacity = 0
        self.apply(spot=True)
        self.assertEqual(self.phases(), ["gone", "running"])

    def test_nodes_share_a_fabric_and_reach_each_other_and_the_world(self):
        fields = {"fabric": "rdma", "ports": ["8000-8007"]}
        self.apply(**fields)
        self.user.lose_journal()
        self.apply("--adopt", **fields)
        self.apply(nodes=5, **fields)
        first, *others = self.stub.machines
        self.assertEqual(len(self.stub.side("gpu-clusters")), 1)
        for other in others:
            self.assertEqual(other.spec["gpuCluster"], first.spec["gpuCluster"])
            self.assertTrue(self.stub.admits(first, 29500, f"{other.private_address}/32"))
        self.assertEqual([rule["protocol"] for rule in self.stub.rules(first, "egress")], ["ANY"])
        self.assertEqual(self.user.actions(), [])
        self.destroy()

    def test_choices_arrive_and_are_read_back(self):
        fields = {"subnet": f"vpcsubnet-{WEST}-lab", "disk": "300GiB", "image": "computeimage-e00a",
                  "instance_profile": ACCOUNT, "reservation": "block", "ssh": {"address": "private"},
                  "volumes": {"datasets": "/data"}}
        self.apply(**fields)
        machine, = self.stub.machines
        self.assert_has(machine.spec["bootDisk"]["managedDisk"]["spec"],
                        {"sizeGibibytes": "300", "sourceImageId": "computeimage-e00a"})
        self.assertNotIn("publicIpAddress", machine.spec["networkInterfaces"][0])
        script = base64.b64decode(re.search(r"echo (\S+)", machine.script)[1]).decode()
        self.assertIn(f"attach '{machine.spec['filesystems'][0]['mountTag']}' '/data'", script)
        self.user.lose_journal()
        self.apply("--adopt", **fields)
        self.assertEqual((self.user.actions(), self.phases()), ([], ["running"]))
        self.destroy()

    def test_a_cluster_that_moves_to_another_network_settles(self):
        self.apply(nodes=2, ports=[{"port": 8080, "from": "198.51.100.0/24"}])
        self.apply("--yes", nodes=2, subnet=f"vpcsubnet-{NORTH}-lab")
        self.apply(nodes=2, subnet=f"vpcsubnet-{NORTH}-lab")
        self.assertEqual((self.user.actions(), self.phases()), ([], ["gone"] * 2 + ["running"] * 2))
        self.destroy()

    def test_the_address_that_a_stopped_node_gave_up_is_shut_out(self):
        for state in "running", "stopped", "running":
            self.declare(state=state)
            spec = json.loads((self.user.directory / "gpuprov.yaml").read_text())
            spec["clusters"]["serve"] = {**spec["clusters"]["train"], "state": "running", "ports": [8080]}
            self.user.write(json.dumps(spec))
            self.user.run("apply")
            serve, train = sorted(self.stub.machines, key=lambda machine: machine.name)
            self.assertEqual(self.stub.admits(serve, 8080, f"{train.address}/32"), state == "running")

    def test_offers_do_without_prices_and_advice(self):
        self.stub.intercept = lambda request, proceed: (
            error(7, "permissionDenied") if request.path.startswith(("/billing", "/capacity")) else proceed())
        self.apply()
        self.assert_has(self.user.calls("offers")[0]["offers"][0], {"price_microusd": -1, "stock": None})
        self.assertIn("default-subnet", self.stub.machines[0].spec["networkInterfaces"][0]["subnetId"])

    def test_two_projects_of_a_region_need_a_choice_and_no_choice_forgets_a_node(self):
        self.apply()
        self.stub.projects["project-e00b"] = "eu-north1"
        self.assertIn("`projects`", self.apply(status=2).stderr)
        self.configure(projects=[NORTH])
        self.apply()
        self.configure(projects=[WEST])
        self.user.run("destroy", "--yes", status=None)
        self.assertEqual(self.phases(), ["gone"])

    def test_what_the_firewall_cannot_say_is_refused(self):
        self.assertIn("at most 8 ports", self.apply(status=1, ports=["8000-8008"]).stderr)
        self.assertIn("no IPv6", self.apply(status=1, ssh={"from": ["2001:db8::/32"]}).stderr)
        self.assertEqual(self.stub.exchanges, [])

    def test_credentials_come_from_a_file_the_cli_or_a_variable(self):
        self.user.write(self.stub.key_file("other"), ".nebius/credentials.json")
        self.assertIn("gave no token", self.apply(status=2).stderr)
        (self.user.directory / ".nebius/credentials.json").unlink()
        self.assertIn("set NEBIUS_IAM_TOKEN", self.apply(status=2).stderr)
        self.user.write("default: work\n", ".nebius/config.yaml")
        program = tokens.install_program(self.user, "nebius", "iam get-access-token")
        self.apply()
        program.unlink()
        self.assertIn("nebius iam get-access-token", self.apply(status=2).stderr)
        self.user.env["NEBIUS_IAM_TOKEN"] = SECRET
        self.apply()
        self.user.env["NEBIUS_IAM_TOKEN"] = "expired"
        self.user.write(self.stub.key_file(), "robot.json")
        self.configure(credentials_file="robot.json")
        self.apply()
        self.assertEqual(self.phases(), ["running"])
