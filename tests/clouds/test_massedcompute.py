"""Massed Compute."""
import json
import re

from tests.clouds import suite
from tests.clouds.stub import SECRET, Reply, Stub, route

PRODUCTS = {  # description, cents an hour, how many are free
    "gpu_8x_h100": ("8x H100 (80GB)", 2160, 5),
    "gpu_8x_H100_SXM5": ("8x H100 SXM5 (80GB)", 2480, 5),
    "gpu_8x_h100_spot": ("8x H100 (80GB) [Spot]", 1700, 5),
    "gpu_1x_a6000": ("1x RTX A6000", 57, 9),
    "gpu_8x_A100_SXM4": ("8x A100 SXM4 (80GB)", 1020, 0),
}
STATUSES = {"booting": "rented", "running": "Running", "deleting": "terminating", "failed": "error"}
IMAGES = {7: "Base Ubuntu Desktop 22.04", 84: "Ubuntu Server 22.04 w/ drivers"}
PASSWORD = "planted-machine-password"


def error(status, message):
    return Reply(status, {"message": message})


class MassedCompute(Stub):
    type = "massedcompute"
    prefix = "/api/v1"

    def populate(self):
        self.secrets.append(PASSWORD)

    def credentials(self, home):
        config = home / ".config/massed-compute/config.json"
        config.parent.mkdir(parents=True)
        config.write_text(json.dumps({"apiKey": SECRET}))
        return {}

    def authorize(self, request):
        if request.headers.get("Authorization") != f"Bearer {SECRET}":
            raise error(401, "Unauthorized")

    def throttled(self):
        return error(429, "Too Many Requests")

    def broken(self):
        return error(500, "Internal Server Error")

    def machine_id(self, number):
        return f"00000000-0000-4000-8000-{number:012}"

    def describe(self, machine):
        description, cents, _ = PRODUCTS[machine.offer]
        return {"uuid": machine.id, "name": machine.name, "ip": machine.address, "username": "Ubuntu",
                "password": PASSWORD, "status": STATUSES[machine.phase], "active": 1,
                "os_booted": int(machine.phase != "booting"), "command_startup": machine.script,
                "created": self.timestamp(machine.created),
                "image": {"id": machine.image, "name": IMAGES[machine.image]},
                "product": {"name": machine.offer, "description": description, "gpu_count": 8,
                            "price_hr": f"{cents / 100:.6f}", "final_price_hr": f"{cents / 100:.6f}"}}

    @route("GET", "/gpu-inventory")
    def inventory(self, request):
        return {"gpu_inventory": {
            name: {"instance_type": {"name": name, "description": description, "price_cents_per_hour": cents,
                                     "specs": {"vcpu_count": 6, "memory_gib": 48, "storage_gb": 256}},
                   "capacity_available": free, "regions_with_capacity_available": []}
            for name, (description, cents, free) in PRODUCTS.items()}}

    @route("GET", "/images")
    def images(self, request):
        return {"images": [{"vm_image_id": number, "vm_image_name": name} for number, name in IMAGES.items()]}

    @route("GET", "/storage-volumes")
    def volumes(self, request):
        volume = {"id": "v1", "name": "datasets", "status": "active", "mountPath": "/data"}
        return {"storageVolumes": [volume]}

    @route("GET", "/instance", "list")
    def instances(self, request):
        return {"runningInstances": [self.describe(machine) for machine in self.listed()]}

    @route("POST", "/instance/launch", "create")
    def launch(self, request):
        body = request.json
        assert body["regionName"] == "any" and body["imageId"] in IMAGES
        keys = [key["public_key"] for key in self.side("key").values() if key["name"] in body["sshKeys"]]
        if not keys:
            return error(400, "SSH Key does not exist")
        if set(body.get("volumeIds", [])) - {"v1"}:
            return error(404, "Volume not found")
        if not PRODUCTS[body["productName"]][2] or not self.has_stock(body["productName"]):
            return error(400, "No Availability")
        machine = self.rent(body["productName"], name=body["instanceName"], public_key=keys[0],
                            script=body.get("command"), image=body["imageId"],
                            spot=body["productName"].endswith("_spot"),
                            volumes=["datasets" for _ in body.get("volumeIds", [])])
        return Reply(202, {"response": machine.id})

    @route("POST", "/instance/terminate", "delete")
    def terminate(self, request):
        machines = [self.find(each) for each in request.json["instanceUuids"]]
        if not all(machines):
            return error(404, "Instance not found")
        for machine in machines:
            machine.delete()
        ended = [{"id": machine.id, "name": machine.name, "status": "terminated"} for machine in machines]
        return Reply(202, {"response": {"data": {"terminated_instances": ended}}})

    @route("GET", "/ssh-keys")
    def keys(self, request):
        return {"sshKeys": list(self.side("key").values())}

    @route("POST", "/ssh-keys")
    def add_key(self, request):
        name, key_id = request.json["name"], str(next(self.numbers))
        if not re.fullmatch("[A-Za-z0-9 ]+", name):
            return error(400, "The name may not hold punctuation")
        if any(key["name"] == name for key in self.side("key").values()):
            return error(400, "The name has already been taken")
        self.side("key")[key_id] = {"id": key_id, "name": name, "public_key": request.json["publicKey"]}
        return {"sshKey": {"id": key_id, "name": name}}

    @route("DELETE", "/ssh-keys/{id}")
    def delete_key(self, request, key_id):
        return {"result": {}} if self.side("key").pop(key_id, None) else error(404, "Not found")


class Test(suite.Suite):
    stub_class = MassedCompute
    lacks = {"regions", "zones", "fabric", "reservation", "subnet", "instance_profile", "disk", "labels",
             "ports", "state"}
    errors = [
        (error(400, "No Availability"), "capacity"),
        (Reply(500, {"response": "No Availability"}), "capacity"),
        (error(400, "You have reached your limit of running instances"), "quota"),
        (Reply(403, {"error": "Insufficient Funds"}), "balance"),
        (error(400, "SSH Key does not exist"), "unavailable"),
        (error(400, "User does not exist, is disabled"), "credentials"),
        (Reply(422, {"detail": "Bad body"}), "invalid"),
    ]
    offers = [
        ({"gpus": "H100:8", "spot": "auto"},
         [{"instance_type": "gpu_8x_h100_spot", "spot": True, "price_microusd": 17000000},
          {"gpu": "H100", "stock": suite.IN_STOCK}, {"gpu": "H100-SXM"}]),
        ({"gpus": "RTX-A6000"}, [{"instance_type": "gpu_1x_a6000", "gpu_memory_mib": 49152}]),
        ({"gpus": "A100-80GB:8"}, [{"instance_type": "gpu_8x_A100_SXM4", "stock": suite.SOLD_OUT}]),
    ]
    instance = {"gpu": "H100", "gpu_count": 8, "price_microusd": 21600000}

    def test_an_unknown_image_shows_in_the_plan(self):
        self.assertIn('do not include "Plan 9"', self.apply(image="Plan 9", status=2).stderr)
        self.assertEqual(self.stub.leftovers(), [])

    def test_a_machine_that_fails_to_boot_is_released(self):
        def spoil(proceed):
            reply = proceed()
            self.stub.machines[0].enter("failed")
            return reply
        self.disturb("create", spoil)
        self.apply()
        self.assertEqual(self.phases(), ["gone", "running"])

    def test_protect_is_refused_with_a_shared_owner(self):
        self.assertIn("has no tags", self.apply(top={"owner": "ci"}, protect=True, status=1).stderr)
