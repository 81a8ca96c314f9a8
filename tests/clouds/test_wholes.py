"""Nodes that are ordered and ended only together, as RunPod sells them with a fabric."""
import signal

from tests.clouds import suite, test_runpod
from tests.clouds.rig import CloudTest
from tests.clouds.stub import HANG_UP, Reply


class Test(CloudTest):
    cluster = {"gpus": "H100:8", "fabric": "rdma", "nodes": 3}
    declare, apply, phases, disturb = (
        suite.Suite.declare, suite.Suite.apply, suite.Suite.phases, suite.Suite.disturb)

    def setUp(self):
        super().setUp()
        self.stub = self.open_account(test_runpod.RunPod)

    def changes(self):
        return [request.route for request, *_ in self.stub.exchanges if request.method != "GET"]

    def assert_untouched(self):
        self.assertEqual((self.phases(), self.changes()), (["running"] * 3, ["POST /clusters"]))

    def assert_replaced(self, count=3):
        self.assertEqual(self.phases(), ["gone"] * 3 + ["running"] * count)
        self.assertEqual(len(self.stub.clusters), 1)

    def crash_after_create(self):
        self.disturb("create", lambda proceed: self.user.process.kill() or proceed())
        self.declare()
        with self.user.start("apply") as process:
            process.communicate(timeout=60)
        self.assertEqual(process.returncode, -signal.SIGKILL)

    def test_one_call_makes_it_and_one_ends_it(self):
        self.apply()
        members = sorted(self.stub.machines, key=lambda pod: pod.rank)
        self.assertEqual([node["host"] for _, node in sorted(self.user.nodes().items())],
                         [pod.address for pod in members])
        self.assertEqual([each["access"]["private_address"]
                          for each in self.user.calls("list")[-1]["instances"]],
                         [pod.private_address for pod in members])
        self.assertEqual({request.query["product"] for request, *_ in self.stub.exchanges
                          if request.route == "GET /catalog/gpus"}, {"CLUSTER"})
        self.apply()
        self.assert_untouched()
        self.destroy()
        self.assertEqual(self.changes(), ["POST /clusters", "DELETE /clusters/{id}"])

    def test_a_lost_reply_is_found_though_no_pod_is_listed_for_long(self):
        self.stub.placing_seconds = 200
        self.disturb("create", lambda proceed: proceed() and HANG_UP)
        self.apply()
        self.assert_untouched()
        self.destroy()

    def test_a_create_that_never_arrived_is_sent_again(self):
        self.disturb("create", lambda proceed: HANG_UP)
        self.apply()
        self.assert_untouched()

    def test_a_crash_resumes_with_no_second_order(self):
        self.crash_after_create()
        self.apply()
        self.assert_untouched()

    def test_an_unfinished_launch_of_another_size_is_given_up_as_a_whole(self):
        self.crash_after_create()
        self.apply(nodes=2)
        self.assert_replaced(2)

    def test_one_with_no_pods_is_destroyed_even_without_a_journal(self):
        self.stub.placing_seconds, self.stub.lag_seconds = 10 ** 6, 0
        self.crash_after_create()
        self.user.lose_journal()
        self.user.run("destroy", "--yes", "--adopt")
        self.assertEqual((self.phases(), self.stub.leftovers()), (["gone"] * 3, []))

    def test_an_interrupt_during_boot_releases_it(self):
        def interrupt(request, proceed):
            if request.role == "list" and self.stub.machines:
                self.stub.intercept = None
                self.user.process.send_signal(signal.SIGINT)
            return proceed()
        self.stub.intercept, self.stub.boot_seconds = interrupt, 60
        self.apply(status=2)
        self.assertEqual((self.phases(), self.stub.leftovers()), (["gone"] * 3, []))

    def test_capacity_fails_over(self):
        self.stub.first_offer_capacity = 2
        self.apply()
        self.assertEqual([pod.offer[2] for pod in self.stub.machines], ["US-KS-2"] * 3)
        self.destroy()

    def test_a_member_that_fails_to_boot_releases_all_before_the_next_offer(self):
        def fail_one(proceed):
            reply = proceed()
            self.stub.machines[1].enter("failed")
            return reply
        self.disturb("create", fail_one)
        self.apply()
        self.assert_replaced()
        self.assertEqual(self.changes(), ["POST /clusters", "DELETE /clusters/{id}", "POST /clusters"])

    def test_partial_changes_are_refused_with_their_fix(self):
        self.apply()
        for args, fields, fix in [
                ((), {"nodes": 2}, "cannot be resized; end them all with `destroy --target cluster/train`"),
                ((), {"nodes": 4}, "cannot be resized"),
                ((), {"nodes": 4, "fabric": "none"}, "cannot be resized"),
                (("--replace", "cluster/train"), {"nodes": 2}, "cannot be resized"),
                (("--replace", "cluster/train/1"), {}, "replace them all with --replace cluster/train"),
                (("--target", "cluster/train/1"), {"image": "other"}, "with --target cluster/train")]:
            with self.subTest(args=args, fields=fields):
                done = self.apply("--yes", *args, status=2, **fields)
                self.assertIn(fix, done.stdout + done.stderr)
                self.assert_untouched()
        self.declare()
        done = self.user.run("destroy", "--yes", "--target", "cluster/train/0", status=2)
        self.assertIn("only together", done.stdout + done.stderr)
        self.assert_untouched()
        self.user.run("destroy", "--yes", "--target", "cluster/train")
        self.apply(nodes=2)
        self.assert_replaced(2)

    def test_a_part_is_never_ordered(self):
        done = self.apply("--target", "cluster/train/0", "--target", "cluster/train/1", status=2)
        self.assertIn("only for all 3 nodes", done.stdout + done.stderr)
        self.assertEqual(self.changes(), [])

    def test_a_replacement_of_all_is_held_until_it_is_approved(self):
        self.apply()
        self.assertIn("3 held", self.apply(image="other", status=2).stdout)
        self.assert_untouched()
        self.apply("--yes", image="other")
        self.assert_replaced()
        self.assertEqual(self.changes(), ["POST /clusters"] * 2 + ["DELETE /clusters/{id}"])

    def test_it_can_be_deleted_before_its_replacement(self):
        self.apply()
        self.apply("--yes", image="other", replace="delete_first")
        self.assertEqual(self.changes(), ["POST /clusters", "DELETE /clusters/{id}", "POST /clusters"])

    def test_a_member_that_fails_later_takes_no_other_with_it(self):
        self.apply()
        for phase in ("failed", "stopped", "gone"):
            self.stub.machines[1].enter(phase)
            self.apply("--yes", status=2)
            self.assertEqual((self.phases(), self.changes()),
                             (["running", phase, "running"], ["POST /clusters"]))
        self.apply("--yes", "--replace", "cluster/train")
        self.assert_replaced()

    def test_one_that_was_deleted_by_hand_is_made_again(self):
        self.apply()
        self.stub.delete_cluster(None, *self.stub.clusters)
        self.apply()
        self.assert_replaced()

    def test_one_that_is_renamed_or_left_out_of_the_list_is_not_forgotten(self):
        self.apply()
        next(iter(self.stub.clusters.values()))[0]["name"] = "mine"
        self.stub.intercept = lambda request, proceed: (
            Reply(200, {"clusters": []}) if request.route == "GET /clusters" else proceed())
        self.apply()
        self.assert_untouched()
        self.destroy()

    def test_a_failed_teardown_is_cleaned_by_the_next_run(self):
        self.apply()
        self.disturb("delete", lambda proceed: self.stub.broken(), times=1000)
        self.assertIn("may still bill", self.user.run("destroy", "--yes", status=2).stderr)
        self.assertEqual([node["state"] for node in self.user.nodes().values()], ["leaked"] * 3)
        self.stub.intercept = None
        self.destroy()

    def test_it_is_adopted_and_other_projects_are_left_alone(self):
        self.apply(top={"project": "other"})
        theirs = self.stub.leftovers()
        self.apply()
        self.user.lose_journal()
        self.assertIn("--adopt", self.apply("--yes", status=2).stderr)
        self.apply("--adopt")
        self.assertEqual((self.user.actions(), self.phases()), ([], ["running"] * 6))
        self.user.run("destroy", "--yes")
        self.assertEqual(self.stub.leftovers(), theirs)

    def test_what_cannot_be_ordered_is_refused(self):
        for fields, message in [({"nodes": 1}, "2 to 250 nodes"), ({"nodes": 251}, "2 to 250 nodes"),
                                ({"state": "stopped"}, "cannot be stopped")]:
            self.assertIn(message, self.apply(status=1, **fields).stderr)
        self.assertEqual(self.stub.exchanges, [])
