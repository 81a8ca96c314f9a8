"""Clusters on AWS, as moto plays it, with signatures checked."""
import json

from tests.support.lifecycle import UserTest
from tests.support.moto import Moto

SPEC = """
    project: llama
    clusters:
      train: {provider: aws, gpus: "H100:8", wait_for: running, %s}
"""
ONLY_ASSUME = json.dumps({"Version": "2012-10-17", "Statement": [
    {"Effect": "Allow", "Action": "sts:AssumeRole", "Resource": "*"}]})


class Aws(UserTest):
    @classmethod
    def setUpClass(cls):
        cls.moto = Moto()
        cls.addClassCleanup(cls.moto.close)

    def setUp(self):
        super().setUp()
        self.moto.reset()
        self.user.env.update(self.moto.env)

    def apply(self, fields, *args, **options):
        self.user.write(SPEC % fields)
        return self.user.run("apply", *args, **options)

    def ranks(self):
        """The id of each live instance by rank, once the journal is seen to agree."""
        instances = self.moto.instances()
        ranks = {instance["rank"]: instance["instanceId"] for instance in instances}
        self.assertEqual(len(ranks), len(instances))
        self.assertEqual({f"cluster/train/{rank}": id for rank, id in ranks.items()},
                         {address: node["instance_id"]
                          for address, node in self.user.nodes().items()})
        self.assert_settled()
        return ranks

    def firewall(self):
        [group] = [g["groupId"] for g in self.moto.groups() if "gpuprov:cluster" in g["tagSet"]]
        return group

    def assert_destroys(self):
        self.user.run("destroy", "--yes")
        self.assertEqual(self.moto.everything(), [])

    def test_a_launch_waits_for_the_deletes_that_pay_for_it(self):
        spec = SPEC % "nodes: 1" + "    max_hourly_cost: 60\n"
        self.user.write(spec.replace("train", "old"))
        self.user.run("apply")
        self.user.write(spec)
        self.user.run("apply", "--yes")
        self.assertEqual(list(self.ranks()), [0])

    def test_a_slash_makes_no_other_endpoint(self):
        self.apply("nodes: 1")
        self.user.env["AWS_ENDPOINT_URL"] += "/"
        self.assert_settled()

    def test_forgetting_moves_nodes_to_another_endpoint_of_their_account(self):
        self.apply("nodes: 2")
        before = self.ranks()
        self.user.env["AWS_ENDPOINT_URL"] = self.moto.direct_url
        self.assertNotIn("saves", self.user.run("apply", "--yes", "--forget", "train").stdout)
        self.assertEqual(self.ranks(), before)

    def test_a_region_that_only_the_journal_knows_is_named(self):
        self.apply("regions: us-west-2")
        self.user.write(SPEC % "nodes: 1")
        self.user.env["AWS_SECRET_ACCESS_KEY"] = "wrong"
        self.assertIn("aws us-west-2 could not be read", self.user.run("plan", status=1).stderr)

    def test_the_plan_prices_a_replacement_as_a_difference(self):
        self.user.write(SPEC.replace("H100:8", "T4") % "nodes: 1")
        self.user.run("apply")
        self.user.write(SPEC % "ports: [{port: 443, from: 10.0.0.0/8}]")
        plan = self.user.run("plan").stdout
        self.assertRegex(plan, r"costs +\$54\.51/h more")
        self.assertIn("[{port: 443, from: [10.0.0.0/8]}]", plan)

    def test_lifecycle(self):
        self.user.write(SPEC % "nodes: 2")
        self.assertIn("create", dict(self.user.actions()))
        self.assertEqual(self.moto.actions(changes_only=True), [])
        self.assertIn("has no Deep Learning AMI", self.user.run("apply").stderr)
        first = self.ranks()
        self.assertEqual(sorted(first), [0, 1])
        self.assertEqual({i["instanceType"] for i in self.moto.instances()}, {"p5.48xlarge"})

        self.moto.actions()
        self.user.run("apply")
        self.assertEqual(self.moto.actions(changes_only=True), [])

        self.apply("nodes: 4")
        grown = self.ranks()
        self.assertEqual(sorted(grown), [0, 1, 2, 3])
        self.assertLessEqual(first.items(), grown.items())

        self.assertIn("--yes", self.apply("nodes: 3", status=2).stderr)
        self.assertEqual(len(self.moto.instances()), 4)
        self.apply("nodes: 3", "--yes")
        self.assertEqual(self.ranks(), {rank: grown[rank] for rank in range(3)})
        self.assertEqual(len(self.moto.volumes()), 3)
        self.assert_destroys()

    def test_a_hundred_nodes_take_few_requests(self):
        self.apply("nodes: 100")
        actions = self.moto.actions()
        self.assertEqual(actions.count("RunInstances"), 1)
        self.assertLessEqual(len(actions), 40, actions)
        self.assertEqual(self.user.actions(), [])
        self.assertLessEqual(len(self.moto.actions()), 10)
        self.assertEqual(len(self.moto.instances()), 100)
        self.assert_destroys()

    def test_instances_that_drift_are_put_back(self):
        self.apply("nodes: 4")
        before = self.ranks()
        self.moto.terminate(before[1])
        self.moto.stop(before[2])
        self.moto.untag(before[3], *self.moto.instances()[0]["tagSet"])
        self.user.run("apply")
        after = self.ranks()
        self.assertNotEqual(after.pop(1), before.pop(1))
        self.assertEqual(after, before)
        self.assertEqual({i["instanceState"]["name"] for i in self.moto.instances()}, {"running"})
        self.assert_destroys()

    def test_a_firewall_that_drifts_is_put_back(self):
        self.apply('ports: [{port: 8080, from: [10.0.0.0/8, "2001:db8::/32"]}], '
                   'ssh: {from: 192.0.2.0/24}')
        group = self.firewall()
        [project] = [g["groupId"] for g in self.moto.groups() if g["groupId"] != group]
        declared = {("-1", None, group), ("tcp", 22, "192.0.2.0/24"), ("tcp", 8080, project),
                    ("tcp", 8080, "10.0.0.0/8"), ("tcp", 8080, "2001:db8::/32")}
        self.assertEqual(self.moto.rules(group), declared)
        nodes = self.ranks()

        self.moto.edit_group(group, False, "tcp", 22, "192.0.2.0/24")
        self.moto.edit_group(group, True, "icmp", -1, "0.0.0.0/0")
        self.assertNotEqual(self.user.actions(), [])
        self.user.run("apply")
        self.assertEqual(self.moto.rules(group), declared)

        self.moto.edit_group(project, True, "tcp", 3389, "0.0.0.0/0")
        self.user.run("apply")
        self.assertEqual(self.moto.rules(project), set())

        self.moto.untag(group, "gpuprov:project", "gpuprov:owner", "gpuprov:cluster")
        self.user.run("apply")
        self.assertEqual(self.firewall(), group)
        self.assertEqual(self.ranks(), nodes)
        self.assert_destroys()

    def test_spot_in_a_zone_with_an_image_and_a_disk(self):
        self.apply("spot: true, zones: [us-west-2b], image: ami-12c6146b, disk: 300GB")
        [instance] = self.moto.instances("us-west-2")
        [volume] = self.moto.volumes("us-west-2")
        self.assertEqual(
            (instance["instanceLifecycle"], instance["placement"]["availabilityZone"],
             instance["imageId"], instance["metadataOptions"]["httpTokens"]),
            ("spot", "us-west-2b", "ami-12c6146b", "required"))
        self.assertEqual((volume["size"], volume["volumeType"]), ("300", "gp3"))
        self.assert_settled()
        self.assert_destroys()
        self.assertEqual(self.moto.everything("us-west-2"), [])

    def test_labels_change_in_place(self):
        text = "a b+c&d=%20 <é>*~"
        self.apply(f'labels: {{team: "{text}", old: x}}')
        nodes = self.ranks()
        self.assertEqual(self.moto.instances()[0]["tagSet"]["team"], text)
        self.assertEqual(self.moto.volumes()[0]["tagSet"]["team"], text)
        self.apply("labels: {team: other}")
        tags = self.moto.instances()[0]["tagSet"]
        self.assertEqual((tags["team"], "old" in tags), ("other", False))
        self.assertEqual(self.ranks(), nodes)

    def test_another_journal_adopts_the_cluster(self):
        self.apply("nodes: 2, ports: [80]")
        nodes, everything = self.ranks(), self.moto.everything()
        self.user.env["GPUPROV_HOME"] += "-other"
        self.assertIn("--adopt", self.user.run("apply", status=2).stderr)
        self.user.run("apply", "--adopt")
        self.assertEqual((self.ranks(), self.moto.everything()), (nodes, everything))
        self.apply("nodes: 3, ports: [80]")
        self.assertEqual((len(self.ranks()), len(self.moto.groups())), (3, 2))
        self.assert_destroys()

    def test_what_cannot_be_had_leaves_nothing(self):
        for fields, message in [("image: ami-00000000", "image ami-00000000 is not available"),
                                ("subnet: subnet-0", "InvalidSubnetID.NotFound"),
                                ("instance_profile: absent", "absent not found")]:
            with self.subTest(fields):
                self.assertIn(message, self.apply(fields, status=2).stderr)
                self.assertEqual(self.moto.everything(), [])

    def test_no_node_is_deleted_for_an_image_that_is_not_there(self):
        self.apply("nodes: 1")
        nodes = self.moto.instances()
        failed = self.apply("image: ami-00000000, replace: delete_first", "--yes", status=2)
        self.assertIn("image ami-00000000 is not available", failed.stdout)
        self.assertEqual(self.moto.instances(), nodes)

    def test_bad_credentials_change_nothing_and_forget_nothing(self):
        self.apply("nodes: 1")
        nodes = self.ranks()
        self.moto.actions()
        self.user.env.update(AWS_SECRET_ACCESS_KEY="hunter2", GPUPROV_LOG="debug")
        for args in ["apply", "--yes"], ["destroy", "--yes"]:
            done = self.user.run(*args, status=2)
            self.assertIn("SignatureDoesNotMatch", done.stderr)
            self.assertNotIn("hunter2", done.stdout + done.stderr)
        del self.user.env["AWS_ACCESS_KEY_ID"]
        self.assertIn("aws configure", self.user.run("plan", status=1).stderr)
        self.assertEqual(self.moto.actions(changes_only=True), [])
        self.user.env.update(self.moto.env)
        self.assertEqual(self.ranks(), nodes)

    def test_a_role_is_assumed(self):
        key_id, secret = self.moto.add_user("weak", ONLY_ASSUME)
        role = self.moto.add_role("provisioner", "weak")
        del self.user.env["AWS_ACCESS_KEY_ID"], self.user.env["AWS_SECRET_ACCESS_KEY"]
        (self.user.directory / ".aws").mkdir()
        self.user.write(f"""
            [default]
            aws_access_key_id = {key_id}
            aws_secret_access_key = {secret}
            [profile provisioner]
            role_arn = {role}
            source_profile = default
            """, ".aws/config")
        self.assertIn("not authorized", self.apply("nodes: 1", status=2).stderr)
        self.assertEqual(self.moto.everything(), [])

        self.user.env["AWS_PROFILE"] = "provisioner"
        self.user.run("apply")
        self.assertEqual(list(self.ranks()), [0])
        for path in self.user.state.rglob("*"):
            self.assertFalse(path.is_file() and secret.encode() in path.read_bytes(), path)
        self.assert_destroys()
