"""Hyperstack.

Unconfirmed, and so only assumed here: the text of a stock-out, how a reclaimed spot VM shows, that a PUT
of labels replaces them, and that a restored VM has no public address until it is given one.
"""
import ipaddress
import json

from tests.clouds import suite
from tests.clouds.stub import HANG_UP, PAGE, SECRET, Reply, Stub, route

FLAVORS = [  # name, region, GPU, how many, in stock
    ("n3-H100x8", "CANADA-1", "H100-80G-PCIe", 8, True),
    ("n3-H100-SXM5x8", "US-1", "H100-80G-SXM5", 8, True),
    ("n3-H100x8-spot", "CANADA-1", "H100-80G-PCIe", 8, True),
    ("n3-A100x1", "CANADA-1", "A100-80G-PCIe", 1, False),
    ("n1-cpu-small", "NORWAY-1", "", 0, True),
]
PRICES = {"H100-80G-PCIe": 1.9, "H100-80G-SXM5": 2.4, "H100-80G-PCIe-spot": 1.52, "A100-80G-PCIe": "1.35"}
STATUSES = {"booting": "BUILD", "running": "ACTIVE", "stopping": "HIBERNATING", "stopped": "HIBERNATED",
            "off": "SHUTOFF", "deleting": "DELETING", "failed": "ERROR"}
VMS = "/core/virtual-machines"


def error(status, reason, message="Refused."):
    return Reply(status, {"status": False, "message": message, "error_reason": reason})


def success(**payload):
    return {"status": True, "message": "Success", **payload}


def require(condition, message):
    if not condition:
        raise error(400, "bad_request", message)


def existing(found):
    if not found:
        raise error(404, "not_found", "Not found.")
    return found


def flavor(name, region, gpu, count, stock):
    return {"name": name, "region_name": region, "gpu": gpu, "gpu_count": count, "stock_available": stock}


class Hyperstack(Stub):
    type = "hyperstack"
    prefix = "/v1"
    schema = "hyperstack.json"
    differences = {
        r"reply (403|429): not listed": "It lists neither throttling nor a forbidden create.",
        r"^GET /pricebook reply 200: \d+\.value": "Clients have seen prices as strings.",
        "'virtual_machine_id' is a required": "It requires of a rule a field that it does not define.",
        r"floating_ip: None is not": "It marks nothing as nullable.",
    }

    def credentials(self, home):
        return {"HYPERSTACK_API_KEY": SECRET}

    def authorize(self, request):
        if request.headers.get("api_key") != SECRET:
            raise error(401, "unauthorized")

    def throttled(self):
        return Reply(429, {"status": False, "message": "Too many requests"})

    def broken(self):
        return Reply(500, {"status": False, "message": "Internal Server Error"})

    def machine_id(self, number):
        return 7000 + number

    def admits(self, machine, port, source):
        return any(rule["direction"] == "ingress" and rule["remote_ip_prefix"] == source
                   and rule["protocol"] in ("tcp", "any")
                   and rule.get("port_range_min", 1) <= port <= rule.get("port_range_max", 65535)
                   for rule in machine.rules.values())

    def paged(self, request, key, items):
        number = int(request.query["page"])
        assert request.query["pageSize"]
        return success(**{key: self.page(items, (number - 1) * PAGE)[0]}, page=number, page_size=PAGE,
                       count=len(items))

    def named(self, kind, name):
        return next((each for each in self.side(kind).values() if each["name"] == name), None)

    def side_add(self, kind, side):
        require(len(side["name"]) <= 50, "The name is too long.")
        if self.named(kind, side["name"]):
            raise error(409, "already_exist")
        side["id"] = next(self.numbers)
        self.side(kind)[side["id"]] = side
        return success(**{kind: side})

    def rule_add(self, machine, rule):
        version = ipaddress.ip_network(rule["remote_ip_prefix"]).version
        require(rule["ethertype"] == f"IPv{version}", "Bad ethertype.")
        require(rule["protocol"] in ("tcp", "udp", "icmp", "any"), "Bad protocol.")
        rule = {"id": next(self.numbers), **rule}
        machine.rules[rule["id"]] = rule
        return rule

    def labels_set(self, machine, words):
        require(not any(" " in word for word in words), "Bad label.")
        machine.labels = dict(word.partition(":")[::2] for word in words)

    def describe(self, machine):
        public = machine.floating and machine.phase != "booting"
        waiting = "ATTACHING" if machine.floating else "NO FLOATING IP"
        return {"id": machine.id, "name": machine.name, "status": STATUSES[machine.phase],
                "fixed_ip": machine.private_address, "floating_ip": machine.address if public else None,
                "floating_ip_status": "ATTACHED" if public else waiting, "flavor": machine.flavor,
                "environment": machine.environment, "security_rules": list(machine.rules.values()),
                "created_at": self.timestamp(machine.created)[:-1],
                "labels": [f"{key}:{value}" if value else key for key, value in machine.labels.items()]}

    def vm(self, vm_id, *phases):
        machine = existing(self.find(vm_id))
        require(not phases or machine.phase in phases, "Not in this state.")
        return machine

    @route("GET", "/core/flavors")
    def flavors(self, request):
        return success(data=[{"gpu": row[2], "region_name": row[1], "flavors": [flavor(*row)]}
                             for row in FLAVORS])

    @route("GET", "/pricebook")
    def pricebook(self, request):
        return [{"id": 1, "name": name, "value": value} for name, value in PRICES.items()]

    @route("GET", VMS, "list")
    def vms(self, request):
        return self.paged(request, "instances", [self.describe(machine) for machine in self.listed()])

    @route("GET", VMS + "/{id}")
    def one_vm(self, request, vm_id):
        return success(instance=self.describe(self.vm(vm_id)))

    @route("POST", VMS, "create")
    def create(self, request):
        body = request.json
        require(len(body["name"]) <= 50 and body["image_name"], "Bad name or image.")
        assert body["count"] == 1 and body["enable_port_randomization"] is False
        environment = existing(self.named("environment", body["environment_name"]))
        key = existing(self.named("keypair", body["key_name"]))
        existing(key["environment"] == environment)
        offer = (body["flavor_name"], environment["region"])
        row = existing(next((row for row in FLAVORS if row[:2] == offer), None))
        require(row[4] and self.has_stock(offer), "Not enough stock of this flavor.")
        machine = self.rent(offer, name=body["name"], public_key=key["public_key"], flavor=flavor(*row),
                            script=body.get("user_data"), environment=environment, rules={},
                            spot="spot" in offer[0], floating=body.get("assign_floating_ip"))
        self.labels_set(machine, body.get("labels", []))
        for rule in body.get("security_rules", []):
            self.rule_add(machine, rule)
        return success(instances=[self.describe(machine)])

    @route("DELETE", VMS + "/{id}", "delete")
    def delete(self, request, vm_id):
        require(self.vm(vm_id).phase != "booting", "VM is currently being created and cannot be deleted yet")
        self.vm(vm_id).delete()
        return success()

    @route("GET", VMS + "/{id}/hibernate")
    def hibernate(self, request, vm_id):
        assert request.query.get("retain_ip") != "true", "a retained address is billed"
        self.vm(vm_id, "running").stop()
        self.vm(vm_id).floating = False
        return success()

    @route("GET", VMS + "/{id}/hibernate-restore")
    def restore(self, request, vm_id):
        self.vm(vm_id, "stopped").start()
        return success()

    @route("GET", VMS + "/{id}/start")
    def start(self, request, vm_id):
        self.vm(vm_id, "off").start()
        return success()

    @route("POST", VMS + "/{id}/attach-floatingip")
    def attach_address(self, request, vm_id):
        require(not self.vm(vm_id, "running").floating, "It has one.")
        self.vm(vm_id).floating = True
        return success()

    @route("PUT", VMS + "/{id}/label")
    def label(self, request, vm_id):
        self.labels_set(self.vm(vm_id), request.json["labels"])
        return success()

    @route("POST", VMS + "/{id}/sg-rules")
    def add_rule(self, request, vm_id):
        return success(security_rule=self.rule_add(self.vm(vm_id), request.json))

    @route("DELETE", VMS + "/{id}/sg-rules/{rule}")
    def delete_rule(self, request, vm_id, rule_id):
        existing(self.vm(vm_id).rules.pop(int(rule_id), None))
        return success()

    @route("GET", "/core/environments")
    def environments(self, request):
        theirs = {"id": 900, "name": "default-CANADA-1", "region": "CANADA-1"}
        return self.paged(request, "environments", [theirs, *self.side("environment").values()])

    @route("POST", "/core/environments")
    def add_environment(self, request):
        require(request.json["region"] in [row[1] for row in FLAVORS], "No such region.")
        return self.side_add("environment", request.json)

    @route("DELETE", "/core/environments/{id}")
    def delete_environment(self, request, environment_id):
        environment = existing(self.side("environment").get(int(environment_id)))
        assert environment not in [machine.environment for machine in self.live()]
        assert environment not in [key["environment"] for key in self.side("keypair").values()]
        del self.side("environment")[environment["id"]]
        return success()

    @route("GET", "/core/keypairs")
    def keys(self, request):
        return self.paged(request, "keypairs", list(self.side("keypair").values()))

    @route("POST", "/core/keypairs")
    def add_key(self, request):
        body = request.json
        environment = existing(self.named("environment", body.pop("environment_name")))
        return self.side_add("keypair", {**body, "environment": environment})

    @route("DELETE", "/core/keypair/{id}")
    def delete_key(self, request, key_id):
        existing(self.side("keypair").pop(int(key_id), None))
        return success()


class Test(suite.Suite):
    stub_class = Hyperstack
    lacks = {"zones", "fabric", "reservation", "subnet", "instance_profile", "disk", "volumes"}
    errors = [
        (error(400, "bad_request", "Insufficient balance to create the resource"), "balance"),
        (error(400, "bad_request", "Flavor is out of stock"), "capacity"),
        (error(400, "bad_request", "VM quota reached"), "quota"),
        (error(400, "bad_request"), "invalid"),
        (error(404, "not_found"), "unavailable"),
        (error(403, "forbidden"), "credentials"),
    ]
    offers = [
        ({"gpus": "H100:8"},
         [{"region": "canada-1", "gpu": "H100-PCIe", "price_microusd": 15200000, "stock": suite.IN_STOCK},
          {"region": "us-1", "gpu": "H100-SXM", "price_microusd": 19200000}]),
        ({"gpus": "H100:8", "spot": True}, [{"instance_type": "n3-H100x8-spot", "price_microusd": 12160000}]),
        ({"gpus": "A100-80GB"}, [{"price_microusd": 1350000, "stock": suite.SOLD_OUT}]),
        ({"instance_type": "n1-cpu-small"}, [{"gpu": None, "region": "norway-1", "price_microusd": -1}]),
    ]
    instance = {"region": "canada-1", "gpu": "H100-PCIe", "gpu_count": 8, "instance_type": "n3-H100x8"}

    def test_nodes_reach_each_other_and_only_their_inbound_rules_are_corrected(self):
        self.apply(top={"project": "other"})
        self.apply(nodes=2)
        theirs, first, second = self.stub.machines
        self.assertTrue(self.stub.admits(first, 29500, f"{second.private_address}/32"))
        self.assertFalse(self.stub.admits(theirs, 29500, f"{second.private_address}/32"))
        rule = {"ethertype": "IPv4", "protocol": "any", "remote_ip_prefix": "0.0.0.0/0"}
        self.stub.rule_add(second, {**rule, "direction": "ingress"})
        outbound = self.stub.rule_add(second, {**rule, "direction": "egress"})
        self.apply(nodes=2)
        self.assertFalse(self.stub.admits(second, 80, "0.0.0.0/0"))
        self.assertIn(outbound["id"], second.rules)

    def test_two_clusters_keep_their_own_rules(self):
        clusters = {name: {"provider": "hyperstack", "wait_for": "running", "nodes": 2, **self.cluster}
                    for name in ("one", "two")}
        providers = {"hyperstack": self.stub.settings()}
        self.user.write(json.dumps({"project": "demo", "providers": providers, "clusters": clusters}))
        self.user.run("apply")
        for one in self.stub.machines:
            for other in set(self.stub.machines) - {one}:
                self.assertEqual(self.stub.admits(one, 29500, f"{other.private_address}/32"),
                                 one.name[:6] == other.name[:6])
        self.assertEqual(len(self.stub.side("environment")), 1)

    def test_a_restored_node_has_a_public_address_again(self):
        self.apply(state="stopped")
        self.assertFalse(self.stub.machines[0].floating)
        self.apply()
        self.assertTrue(self.stub.machines[0].floating)

    def test_a_node_that_was_shut_off_is_started(self):
        self.apply()
        self.stub.machines[0].enter("off")
        self.apply()
        self.assertEqual(self.phases(), ["running"])

    def test_a_hibernation_whose_reply_is_lost_succeeds(self):
        self.apply()
        self.stub.intercept = lambda request, proceed: (
            proceed() and HANG_UP if "hibernate" in request.path and self.phases() == ["running"]
            else proceed())
        self.apply(state="stopped")
        self.assertEqual(self.phases(), ["stopped"])

    def test_a_restore_with_no_stock_fails_and_keeps_the_node(self):
        self.apply(state="stopped")
        self.stub.intercept = lambda request, proceed: (
            error(400, "bad_request", "No room for it") if "restore" in request.path else proceed())
        self.assertIn("No room for it", self.apply(status=2).stderr)
        self.assertEqual(self.phases(), ["stopped"])

    def test_a_full_page_is_not_the_last_whatever_its_count_counts(self):
        def answer(request, proceed):
            if request.role != "list":
                return proceed()
            vms = [{"id": number, "name": "theirs"} for number in range(100)]
            vms += [self.stub.describe(machine) for machine in self.stub.listed()]
            page = vms[:100] if request.query["page"] == "1" else vms[100:]
            return Reply(200, success(instances=page, count=len(page)))
        self.apply()
        self.user.lose_journal()
        self.stub.intercept = answer
        self.apply("--adopt")
        self.assertEqual(self.phases(), ["running"])
