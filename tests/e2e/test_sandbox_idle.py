"""Whether a real sandbox's command counts as activity."""
from tests.support.program import wait_until
from tests.support.sandboxes import AgentTest


class Idleness(AgentTest):
    def test_a_command_that_computes_outlasts_one_that_waits(self):
        self.put_template()
        for name, script, timeout in ("busy", "while :; do :; done", "1s"), ("waiting", "sleep 999", "2s"):
            self.create(name, settings={"command": ["sh", "-c", script]},
                        lifecycle_policy={"authority": "cluster", "idle_timeout": timeout})
        wait_until(lambda: self.states()["waiting"] == "stopped", "the idle sandbox to stop")
        self.assertEqual(self.states()["busy"], "running")
