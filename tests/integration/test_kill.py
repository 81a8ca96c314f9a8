"""kill -9 before and after every request that changes anything, against moto.

moto ignores idempotency tokens, so nothing here can lean on them.
"""
import itertools

from tests.support.lifecycle import UserTest
from tests.support.moto import Moto

SPEC = """
    project: kill
    clusters:
      gpu: {provider: aws, gpus: "A100:8", image: ami-12c6146b, wait_for: running, %s}
"""


class Kill(UserTest):
    @classmethod
    def setUpClass(cls):
        cls.moto = Moto()
        cls.addClassCleanup(cls.moto.close)

    def run_until_killed(self, args, hook, effect):
        """Returns whether the run had that many effects."""
        effects = itertools.count(1)

        def strike(request):
            if request.changes and next(effects) == effect:
                process.kill()
                process.wait(30)
                return False

        with self.moto.turn:
            setattr(self.moto, hook, strike)
            process = self.user.start(*args)
        output = process.communicate(timeout=120)
        setattr(self.moto, hook, lambda request: None)
        self.assertIn(process.returncode, (0, -9), output)
        return process.returncode != 0

    def check(self, before, after, args, ranks, made):
        """`made` is how many instances may ever be launched, those of `before` included."""
        for hook in "before", "after":
            for effect in itertools.count(1):
                self.moto.reset()
                self.user.env.update(self.moto.env, GPUPROV_HOME=f"{self.user.state}/{hook}{effect}")
                if before:
                    self.user.write(SPEC % before)
                    self.user.run("apply")
                self.user.write(SPEC % after)
                if not self.run_until_killed(args, hook, effect):
                    self.assertGreater(effect, 1)
                    break
                with self.subTest(f"killed {hook} {self.moto.requests[-1].action}"):
                    self.user.run(*args)
                    self.assert_converged(ranks, made)

    def assert_converged(self, ranks, made):
        instances = self.moto.instances()
        self.assertEqual(sorted(instance["rank"] for instance in instances), list(range(ranks)))
        self.assertEqual(sorted(self.ids()), sorted(instance["instanceId"] for instance in instances))
        self.assertEqual(made, sum(int(request.parameters["MinCount"]) for request in self.moto.requests
                                   if request.action == "RunInstances" and request.status == 200))
        if ranks:
            self.assert_settled()
            self.user.run("destroy", "--yes")
        self.assertEqual(self.moto.everything(), [])

    def test_creating_twenty(self):
        self.check(None, "nodes: 20", ["apply"], ranks=20, made=20)

    def test_replacing_and_shrinking(self):
        self.check("nodes: 3", "nodes: 2, disk: 300GB", ["apply", "--yes"], ranks=2, made=5)

    def test_changing_tags_and_ports(self):
        self.check("nodes: 2, ports: [80], labels: {a: b}", "nodes: 2, ports: [443], labels: {c: d}",
                   ["apply"], ranks=2, made=2)

    def test_destroying(self):
        self.check("nodes: 3", "nodes: 3", ["destroy", "--yes"], ranks=0, made=3)
