"""Vast.ai."""
import json
import operator
import subprocess

from tests.clouds import suite
from tests.clouds.stub import SECRET, Reply, Stub, route

JUPYTER_TOKEN = "planted-jupyter-token"
GB_HOUR = 0.0002
OPERATORS = {"eq": operator.eq, "gte": operator.ge, "lte": operator.le, "in": lambda has, all: has in all}


def ask(number, gpu, megabytes, count, place, dollars, **more):
    return {"id": number, "machine_id": 500 + number, "gpu_name": gpu, "gpu_ram": megabytes,
            "num_gpus": count, "geolocation": place, "dph_base": dollars, "min_bid": dollars / 2,
            "disk_space": 1000, "direct_port_count": 64, "reliability": 0.99, "duration": 30 * 86400,
            "verified": True, "datacenter": False, "rentable": True, "rented": False, **more}


ASKS = [
    *(ask(1 + i, "H100 SXM", 81559, 8, "Texas, US", 16 + i / 10) for i in range(4)),
    *(ask(11 + i, "H100 SXM", 81559, 8, "Sweden, SE", 18 + i / 10, datacenter=True) for i in range(3)),
    ask(21, "H100 SXM", 81559, 8, "Texas, US", 9, direct_port_count=0),
    ask(22, "H100 SXM", 81559, 8, "Texas, US", 9, verified=False),
    ask(23, "H100 SXM", 81559, 8, "Texas, US", 9, duration=3600),
    ask(31, "A100 SXM4", 40960, 1, ", CZ", 0.6),
    ask(32, "A100 SXM4", 81920, 1, ", CZ", 0.9, disk_space=150),
    ask(33, "RTX 4090", 24564, 1, None, 0.3),
]
VOLUME = {"id": 77, "machine_id": 512, "status": "created"}
STATES = {  # actual_status, intended_status
    "booting": ("loading", "running"), "running": ("running", "running"), "stopping": ("running", "stopped"),
    "stopped": ("exited", "stopped"), "failed": ("offline", "running"),
}


def error(status, code, message="Refused."):
    return Reply(status, {"success": False, "error": code, "msg": message})


def require(condition, message):
    if not condition:
        raise error(400, "invalid_args", message)


def labels_read(label):
    require(len(label) <= 1024, "The label is too long.")
    return dict(word.split(":", 1) for word in label.split())


class Vast(Stub):
    type = "vast"
    prefix = "/api"
    schema = "vast.json"
    differences = {
        r"reply (429|5\d\d): not listed": "It lists no faults, and throttling only for some calls.",
        "reply 429: not JSON": "Throttling is often plain text.",
    }
    delete_seconds = 0

    def populate(self):
        self.secrets.append(JUPYTER_TOKEN)
        self.snatched, self.outbid = set(), set()  # asks that another customer gets first

    def credentials(self, home):
        return {"VAST_API_KEY": SECRET}

    def authorize(self, request):
        if request.headers.get("Authorization") != f"Bearer {SECRET}":
            raise error(404 if "bundles" in request.path else 401, "auth_error", "Invalid user key")

    def throttled(self):
        return Reply(429, b"API requests too frequent", {"Content-Type": "text/plain"})

    def broken(self):
        return error(500, "server_error")

    def machine_id(self, number):
        return 9000 + number

    def preempt(self, machine):
        machine.enter("stopped")
        machine.gpus_taken = True

    def free(self):
        return [each for each in ASKS if each not in [machine.ask for machine in self.live()]]

    def describe(self, machine):
        actual, intended = STATES[machine.phase]
        storage = machine.body["disk"] * GB_HOUR
        mapped = actual == "running" and machine.body["runtype"] == "ssh_direct"
        ports = {"22/tcp": [{"HostIp": "0.0.0.0", "HostPort": str(40000 + machine.number)}]}
        return {"id": machine.id, "label": " ".join(map(":".join, machine.labels.items())),
                "actual_status": actual, "cur_state": intended, "status_msg": machine.message,
                "intended_status": "running" if machine.queued else intended,
                **{key: machine.ask[key] for key in ("gpu_name", "gpu_ram", "num_gpus", "geolocation")},
                "public_ipaddr": machine.address + "\n", "local_ipaddrs": "172.17.0.1 \n",
                "ssh_host": "proxy.example", "ssh_port": 12345, "jupyter_token": JUPYTER_TOKEN,
                **({"ports": ports} if mapped else {}),
                "is_bid": machine.spot, "start_date": machine.created, "storage_total_cost": storage,
                "dph_total": machine.body.get("price", machine.ask["dph_base"]) + storage, **machine.told}

    def existing(self, instance_id):
        if not self.find(instance_id):
            raise error(404, "no_such_instance")
        return self.find(instance_id)

    @route("POST", "/v0/bundles/")
    def search(self, request):
        query = request.json
        kind, disk, limit = query.pop("type"), query.pop("allocated_storage"), query.pop("limit")
        order, offers = query.pop("order"), []
        for each in self.free():
            facts = {**each, "geolocation": (each["geolocation"] or "")[-2:]}
            if all(OPERATORS[op](facts[field], value)
                   for field in query for op, value in query[field].items()):
                base = each[{"ondemand": "dph_base", "bid": "min_bid"}[kind]]
                offers.append({**each, "dph_total": base + disk * GB_HOUR})
        return {"offers": sorted(offers, key=lambda offer: [offer[field] for field, _ in order])[:limit]}

    @route("PUT", "/v0/asks/{id}/", "create")
    def create(self, request, ask_id):
        body = request.json
        require(len(body["onstart"]) <= 4048 and body["image"], "Bad arguments.")
        found = next((each for each in self.free() if each["id"] == int(ask_id)), None)
        if not found or found["id"] in self.snatched:
            return error(404, "invalid_args", "error 404/3603: no_such_ask")
        volume = body.get("volume_info")
        require(not volume or (volume["volume_id"], volume["create_new"], found["machine_id"]) ==
                (VOLUME["id"], False, VOLUME["machine_id"]), "The volume is on another machine.")
        require(body["disk"] <= found["disk_space"], "Too little disk.")
        offer = (found["gpu_name"], found["geolocation"])
        if not self.has_stock(offer):
            return error(410, "no_such_ask")
        key = body["onstart"][body["onstart"].index("ssh-ed25519"):].split("'")[0]
        machine = self.rent(offer, ask=found, body=body, labels=labels_read(body["label"]), public_key=key,
                            script=body["onstart"], spot="price" in body, volumes=["77"] if volume else [],
                            gpus_taken=False, queued=False, message=None, told={})
        if machine.spot and (body["price"] < found["min_bid"] or found["id"] in self.outbid):
            self.preempt(machine)
        return {"success": not machine.gpus_taken, "new_contract": machine.id}

    @route("GET", "/v1/instances/", "list")
    def instances(self, request):
        after = int(request.query.get("after_token", 0))
        machines, more = self.page([machine for machine in self.listed() if machine.id > after], 0)
        return {"success": True, "instances": [self.describe(machine) for machine in machines],
                "next_token": more and str(machines[-1].id)}

    @route("PUT", "/v0/instances/{id}/")
    def change(self, request, instance_id):
        machine, body = self.existing(instance_id), request.json
        if "label" in body:
            machine.labels = labels_read(body["label"])
        if "state" in body:
            machine.queued = body["state"] == "running" and machine.gpus_taken
            if machine.queued:  # These words are from users' reports, not from the vendor's documents.
                return {"success": False, "msg": "Required resources are currently unavailable, "
                                                 "state change queued."}
            {"running": machine.start, "stopped": machine.stop}[body["state"]]()
        return {"success": True}

    @route("DELETE", "/v0/instances/{id}/", "delete")
    def delete(self, request, instance_id):
        self.existing(instance_id).delete()
        return {"success": True}

    @route("GET", "/v0/volumes/")
    def volumes(self, request):
        return {"volumes": [VOLUME]}


class Test(suite.Suite):
    stub_class = Vast
    lacks = {"zones", "fabric", "reservation", "subnet", "instance_profile", "ports"}
    samples = {"volumes": {"77": "/data"}}
    errors = [
        (error(404, "invalid_args", "error 404/3603: no_such_ask"), "capacity"),
        (error(410, "no_such_ask"), "capacity"),
        (error(400, "invalid_price"), "invalid"),
        (error(200, "invalid_args"), "invalid"),
        (error(401, "auth_error"), "credentials"),
        (error(403, "forbidden"), "credentials"),
    ]
    offers = [
        ({"gpus": "H100:8"},
         [{"region": "us", "instance_type": "8x H100 SXM 80GB", "price_microusd": 16020000},
          {"region": "se", "stock": suite.IN_STOCK}]),
        ({"gpus": "H100:8", "regions": ["us"], "nodes": 3}, [{"price_microusd": 16220000}]),
        ({"gpus": "H100:8", "regions": ["us"], "nodes": 3, "max_price": 16.15},
         [{"price_microusd": 16120000}]),
        ({"gpus": "H100:8", "regions": ["se"], "spot": "auto"},
         [{"spot": True, "price_microusd": 9920000}, {"price_microusd": 18020000}]),
        ({"gpus": "A100-80GB"}, [{"region": "cz", "gpu_memory_mib": 81920}]),
        ({"gpus": "A100", "disk": "200GB"},
         [{"instance_type": "1x A100 SXM4 40GB", "price_microusd": 640000}]),
        ({"instance_type": "1x RTX 4090 24GB"}, [{"gpu": "RTX4090", "region": None}]),
    ]
    instance = {"region": "us", "instance_type": "8x H100 SXM 80GB", "gpu": "H100-SXM", "gpu_count": 8}

    def asks(self):
        return sorted(machine.ask["id"] for machine in self.stub.live())

    def test_nodes_take_the_cheapest_asks_and_none_above_the_plans_price(self):
        self.stub.snatched = {1}
        self.apply(nodes=2)
        self.assertEqual(self.asks(), [11, 12])
        self.assertNotIn(3, [machine.ask["id"] for machine in self.stub.machines])

    def test_ssh_is_direct_and_user_data_runs_at_the_first_start_alone(self):
        self.apply(user_data="echo ran >>proof #" + "x" * 2000)
        machine, = self.stub.machines
        self.assert_has(self.user.calls("list")[-1]["instances"][0]["access"],
                        {"public_address": machine.address, "port": 40001, "user": "root"})
        home = self.user.directory / "container"
        home.mkdir()
        for _ in range(2):
            subprocess.run(["sh", "-c", machine.script], cwd=home, timeout=30, check=True,
                           env={**self.user.env, "HOME": str(home), "TMPDIR": str(home)})
        self.assertEqual((home / "proof").read_text(), "ran\n")
        self.assertIn(machine.public_key, (home / ".ssh/authorized_keys").read_text().splitlines())
        self.assertIn("at most 2048 bytes", self.apply(user_data="x" * 2049, status=1).stderr)

    def test_a_stopped_node_costs_its_disk_and_a_start_is_never_left_queued(self):
        self.apply(state="stopped")
        self.assertEqual(json.loads(self.user.run("plan", "--json").stdout)["hourly_cost"]["before"], 0.02)
        machine, = self.stub.machines
        machine.gpus_taken = True
        self.assertIn("GPUs are rented to someone else", self.apply("--yes", status=2).stderr)
        self.assertEqual((self.phases(), machine.queued), (["stopped"], False))

    def test_a_container_that_ended_by_itself_is_counted_in_full(self):
        self.apply()
        self.stub.machines[0].told = {"actual_status": "exited"}
        self.assertEqual(json.loads(self.user.run("plan", "--json").stdout)["hourly_cost"]["before"], 16.02)

    def test_a_bid_that_loses_at_once_leaves_no_instance(self):
        self.stub.outbid = {1}
        self.apply(spot=True)
        self.assertEqual((self.phases(), self.asks()), (["gone", "running"], [11]))

    def test_a_container_that_cannot_start_is_released(self):
        def spoil(proceed):
            reply = proceed()
            self.stub.machines[0].told = {"actual_status": "created",
                                          "status_msg": "OCI runtime create failed"}
            return reply
        self.disturb("create", spoil)
        self.apply()
        self.assertEqual(self.phases(), ["gone", "running"])
        self.assertLess(self.user.clock.skipped_seconds(), 600)

    def test_a_node_whose_host_is_offline_is_kept(self):
        self.apply()
        self.stub.machines[0].enter("failed")
        self.assertIn("its status is offline", self.apply("--yes", status=2).stderr)
        self.assertEqual(self.phases(), ["failed"])

    def test_a_delete_that_is_refused_with_200_is_no_success(self):
        self.apply()
        self.disturb("delete", lambda proceed: error(200, "invalid_args", "Not now."), times=1000)
        self.assertIn("Not now.", self.user.run("destroy", "--yes", status=2).stderr)

    def test_settings_narrow_the_hosts(self):
        self.apply(top={"providers": {"vast": {**self.stub.settings(), "datacenter": True}}})
        self.assertEqual(self.asks(), [11])

    def test_the_key_is_read_from_the_vendors_file(self):
        del self.user.env["VAST_API_KEY"]
        self.user.write(SECRET + "\n", ".vast_api_key")
        self.apply()
        self.assertEqual(self.phases(), ["running"])
