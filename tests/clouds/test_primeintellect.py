"""Prime Intellect."""
import json
import re

from tests.clouds import suite
from tests.clouds.stub import PAGE, SECRET, Reply, Stub, route

DISK = {"minCount": 100, "defaultCount": 100, "maxCount": 1000, "step": 50, "pricePerUnit": 0.001,
        "defaultIncludedInPrice": True}
FIELDS = {"name", "cloudId", "gpuType", "socket", "gpuCount", "diskSize", "image", "dataCenterId", "country",
          "sshKeyId"}
STATUSES = {"booting": "PROVISIONING", "running": "ACTIVE", "deleting": "DELETING", "stopped": "STOPPED",
            "failed": "ERROR"}


def offer(provider, gpu, count, region, centre, dollars, **more):
    return {"cloudId": f"{provider}-{gpu}-{count}", "provider": provider, "gpuType": gpu, "socket": "SXM5",
            "gpuCount": count, "gpuMemory": 80, "security": "secure_cloud", "region": region,
            "dataCenter": centre, "country": "US", "stockStatus": "Available",
            "images": ["cuda_12_4_pytorch_2_4", "ubuntu_22_cuda_12"], "disk": {"defaultCount": 500},
            "prices": {"onDemand": dollars, "currency": "USD"}, **more}


OFFERS = [
    offer("hyperstack", "H100_80GB", 8, "canada", "CANADA-1", 19.2),
    offer("runpod", "H100_80GB", 8, "united_states", "US-KS-2", 21, disk=DISK,
          images=["cuda_12_1_pytorch_2_2"], vcpu={"defaultCount": 10, "pricePerUnit": 0.01,
                                                  "defaultIncludedInPrice": False}),
    offer("datacrunch", "H100_80GB", 8, "eu_north", "FIN-01", 8, isSpot=True),
    offer("latitude", "H100_80GB", 8, "united_states", "DAL", 5, prepaidTime=720),
    offer("tensordock", "H100_80GB", 8, "united_states", None, 6, security="community_cloud"),
    offer("scaleway", "A100_80GB", 1, "eu_west", "PAR", 0, prices={"onDemand": 2, "currency": "EUR"}),
    offer("lambdalabs", "A100_80GB", 1, "united_states", "us-east-1", 1.8, stockStatus="Unavailable"),
    offer("lambdalabs", "RTX6000Ada_48GB", 1, None, None, 0.8, socket="PCIe", gpuMemory=48),
]


def error(status, detail="Refused."):
    return Reply(status, {"detail": detail})


def invalid(message):
    return Reply(422, {"errors": [{"param": "pod", "details": message}]})


def require(condition, message):
    if not condition:
        raise invalid(message)


class PrimeIntellect(Stub):
    type = "primeintellect"
    prefix = "/api/v1"
    schema = "primeintellect.json"
    differences = {
        r"reply (400|402|404|429|5\d\d): not listed": "It lists only 401 and 422.",
    }

    def credentials(self, home):
        return {"PRIME_API_KEY": SECRET}

    def authorize(self, request):
        if request.headers.get("Authorization") != f"Bearer {SECRET}":
            raise error(401)

    def throttled(self):
        return error(429)

    def broken(self):
        return error(500)

    def describe(self, machine):
        row, up = OFFERS[machine.offer], machine.phase == "running"
        mapped = [f"root@{machine.address} -p 2{machine.number:04}"]
        connection = mapped if row["provider"] == "runpod" else f"ubuntu@{machine.address}"
        return {"id": machine.id, "userId": "u1", "name": machine.name, "providerType": row["provider"],
                "status": STATUSES[machine.phase], "installationStatus": machine.installation,
                "gpuName": row["gpuType"], "gpuCount": row["gpuCount"], "socket": row["socket"],
                "priceHr": row["prices"]["onDemand"], "isSpot": machine.spot,
                "createdAt": self.timestamp(machine.created), "sshConnection": connection if up else None}

    def paged(self, request, items):
        offset = int(request.query.get("offset", 0))
        return {"data": self.page(items, offset)[0], "total_count": len(items),
                "offset": offset, "limit": PAGE}

    def existing(self, found):
        if not found:
            raise error(404, "Not found")
        return found

    @route("GET", "/availability/gpus")
    def availability(self, request):
        start = (int(request.query.get("page", 1)) - 1) * PAGE
        return {"items": self.page(OFFERS, start)[0], "totalCount": len(OFFERS)}

    @route("GET", "/pods/", "list")
    def pods(self, request):
        return self.paged(request, [self.describe(machine) for machine in self.listed()])

    @route("GET", "/pods/{id}")
    def pod(self, request, pod_id):
        return self.describe(self.existing(self.find(pod_id)))

    @route("POST", "/pods/", "create")
    def create(self, request):
        body, pod = request.json, request.json["pod"]
        require(set(pod) <= FIELDS and re.fullmatch("[A-Za-z0-9-]+", pod["name"]), "Bad field.")
        row = self.existing(next((row for row in OFFERS if row["cloudId"] == pod["cloudId"]), None))
        require(all(pod[key] == row[key] for key in ("gpuType", "socket", "gpuCount", "country")) and
                (body["provider"]["type"], pod.get("dataCenterId")) == (row["provider"], row["dataCenter"]),
                "Not as offered.")
        require(pod["image"] in row["images"], "No such image.")
        require("diskSize" not in pod or pod["diskSize"] in range(100, row["disk"]["maxCount"] + 1, 50),
                "Disk.")
        key = self.existing(self.side("key").get(pod["sshKeyId"]))
        if not self.has_stock(OFFERS.index(row)):
            return error(400, "Out of stock")  # Neither the status nor the words are documented.
        return self.describe(self.rent(OFFERS.index(row), name=pod["name"], public_key=key["publicKey"],
                                       spot=row.get("isSpot", False), body=body, installation="FINISHED"))

    @route("DELETE", "/pods/{id}", "delete")
    def delete(self, request, pod_id):
        self.existing(self.find(pod_id)).delete()
        return {"status": "DELETING"}

    @staticmethod
    def key(key_id, name, public_key):
        return {"id": key_id, "userId": "u1", "name": name, "publicKey": public_key, "isPrimary": False,
                "isUserKey": True}

    @route("GET", "/ssh_keys/")
    def keys(self, request):
        theirs = [self.key(name, name, "ssh-ed25519 AAAAtheirs") for name in ("desk", "laptop")]
        return self.paged(request, [*theirs, *self.side("key").values()])

    @route("POST", "/ssh_keys/")
    def add_key(self, request):
        key = self.key(self.machine_id(next(self.numbers)), request.json["name"], request.json["publicKey"])
        self.side("key")[key["id"]] = key
        return key

    @route("DELETE", "/ssh_keys/{id}")
    def delete_key(self, request, key_id):
        self.existing(self.side("key").pop(key_id, None))
        return {}


class Test(suite.Suite):
    stub_class = PrimeIntellect
    lacks = {"fabric", "reservation", "subnet", "instance_profile", "volumes", "labels", "ports", "user_data",
             "state"}
    errors = [
        (error(400, "Out of stock"), "capacity"),
        (error(400, "Quota exceeded"), "quota"),
        (error(503, "Service unavailable"), "outcome_unknown"),
        (error(401), "credentials"),
        (error(402), "balance"),
        (invalid("Bad field."), "invalid"),
    ]
    offers = [
        ({"gpus": "H100:8"},
         [{"instance_type": "hyperstack 8x H100_80GB SXM5", "gpu": "H100-SXM", "region": "canada",
           "zone": "canada-1", "price_microusd": 19200000, "stock": suite.IN_STOCK},
          {"region": "united_states", "price_microusd": 21100000}]),
        ({"gpus": "H100:8", "disk": "620GB"}, [{"zone": "us-ks-2", "price_microusd": 21650000}]),
        ({"gpus": "H100:8", "disk": "2000GB"}, []),
        ({"gpus": "H100:8", "image": "ubuntu_22_cuda_12", "spot": "auto"},
         [{"spot": True}, {"zone": "canada-1"}]),
        ({"gpus": "A100-80GB"}, [{"price_microusd": -1}, {"stock": suite.SOLD_OUT}]),
        ({"gpus": "RTX6000Ada"}, [{"gpu_memory_mib": 49152, "region": None}]),
    ]
    instance = {"instance_type": "hyperstack 8x H100_80GB SXM5", "gpu": "H100-SXM", "gpu_count": 8,
                "price_microusd": 19200000}

    def test_the_login_and_port_are_the_upstream_providers(self):
        for fields, user, port in [({}, "ubuntu", 22), ({"disk": "620GB"}, "root", 20002)]:
            self.apply(**fields)
            self.assert_has(self.user.calls("list")[-1]["instances"][0]["access"],
                            {"user": user, "port": port})
            self.destroy()
        self.assert_has(self.stub.machines[1].body["pod"],
                        {"diskSize": 650, "image": "cuda_12_1_pytorch_2_2"})

    def test_a_pod_whose_installation_fails_is_released(self):
        def spoil(proceed):
            reply = proceed()
            self.stub.machines[0].installation = "ERROR"
            return reply
        self.disturb("create", spoil)
        self.apply()
        self.assertEqual(self.phases(), ["gone", "running"])

    def test_an_adopted_pod_is_not_replaced_for_the_region_that_no_listing_tells(self):
        self.apply(regions=["canada"], zones=["canada-1"])
        self.user.lose_journal()
        self.apply("--adopt", "--yes", regions=["canada"], zones=["canada-1"])
        self.assertEqual((self.phases(), self.user.actions()), (["running"], []))

    def test_the_key_and_the_team_are_read_from_the_vendors_file(self):
        del self.user.env["PRIME_API_KEY"]
        (self.user.directory / ".prime").mkdir()
        self.user.write(json.dumps({"api_key": SECRET, "team_id": "t1"}), ".prime/config.json")
        self.apply()
        self.assertEqual(self.stub.machines[0].body["team"], {"teamId": "t1"})
