"""The planner alone: 10,000 nodes on the simulated cloud, beside 10,000 terraform_data."""
import json

from tests.bench.measure import measure
from tests.bench.report import figure
from tests.bench.tofu import Tofu
from tests.support.program import BUILD, User

NODES = 10000
CONFIGURATION = 'resource "terraform_data" "node" {\n count = %d\n input = count.index\n}\n' % NODES


def plan_seconds(user, nodes):
    result = json.loads(measure([BUILD / "tests/bench/sim_plan", str(nodes)], user.directory, user.env).out)
    assert result["actions"] == 0
    return result["seconds"]


def run(report):
    user = User()
    try:
        small, large = plan_seconds(user, NODES // 10), plan_seconds(user, NODES)
        tofu = Tofu(user.directory / "tofu", CONFIGURATION, user.env)
        tofu.run("apply", "-auto-approve")
        theirs = tofu.run("plan", "-detailed-exitcode")
    finally:
        user.close()
    report.ratio(f"Empty plan, {NODES:,} simulated nodes", large, "OpenTofu", theirs.seconds, "s", 100)
    report.add(f"The same, {NODES // 10:,} nodes", f"{figure(small)} s", "",
               f"{figure(large / small)}x the time for 10x the nodes", "linear (under 15x)",
               large / small < 15)
