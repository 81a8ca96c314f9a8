"""DigitalOcean."""
import ipaddress
import re

from tests.clouds import suite
from tests.clouds.stub import PAGE, SECRET, Reply, Stub, route

SIZES = {  # GPU, how many, GiB of them all, dollars an hour, regions
    "s-2vcpu-4gb": (None, 0, 0, 0.03571, ["nyc2"]),
    "gpu-h100x1-80gb": ("nvidia_h100", 1, 80, 3.39, ["tor1"]),
    "gpu-h100x8-640gb": ("nvidia_h100", 8, 640, 23.92, ["nyc2", "tor1"]),
    "gpu-mi300x1-192gb": ("amd_mi300x", 1, 192, 1.99, ["tor1"]),
    "gpu-l40sx1-48gb": ("nvidia_l40s", 1, 48, 1.57, []),
}
IMAGES = {"gpu-h100x1-base", "gpu-h100x8-base", "gpu-amd-base", "ubuntu-24-04-x64", 7555620}
STATUSES = {"booting": "new", "running": "active", "stopped": "off", "deleting": "active"}
VOLUME, VPC = "506f78a4-e098-11e5-ad9f-000f53306ae1", "5a4981aa-9653-4bd1-bef5-d6bff52042e4"


def error(status, name, message="Refused.", **headers):
    return Reply(status, {"id": name, "message": message}, headers)


def refusal(message):
    return error(422, "unprocessable_entity", message)


def require(condition, message):
    if not condition:
        raise refusal(message)


def existing(found):
    if not found:
        raise error(404, "not_found", "The resource you requested could not be found.")
    return found


def region(slug):
    return {"slug": slug, "name": slug, "features": [], "available": True, "sizes": []}


def size(slug):
    model, count, memory, price, regions = SIZES[slug]
    gpus = {"gpu_info": {"count": count, "model": model, "vram": {"amount": memory, "unit": "gib"}}}
    return {"slug": slug, "memory": 4096, "vcpus": 2, "disk": 80, "transfer": 4, "description": "Droplet",
            "price_monthly": price * 672, "price_hourly": price, "regions": regions,
            "available": bool(regions), **(gpus if count else {})}


def covers(ports, port):
    return ports == "0" or int(ports.split("-")[0]) <= port <= int(ports.split("-")[-1])


class DigitalOcean(Stub):
    type = "digitalocean"
    prefix = "/v2"
    schema = "digitalocean.json"

    def populate(self):
        self.plain_tags = set()  # Those with no stamp in them may be the user's, and stay.

    def credentials(self, home):
        return {"DIGITALOCEAN_TOKEN": SECRET}

    def authorize(self, request):
        if request.headers.get("Authorization") != f"Bearer {SECRET}":
            raise error(401, "unauthorized", "Unable to authenticate you.")

    def throttled(self):
        return error(429, "too_many_requests", "API rate limit exceeded.", **{"retry-after": 5})

    def broken(self):
        return error(500, "server_error", "Unexpected server-side error")

    def machine_id(self, number):
        return 3164440 + number

    def firewalls_of(self, machine):
        return [each for each in self.side("firewall").values() if set(each["tags"]) & set(machine.tags)]

    def admits(self, machine, port, source):
        firewalls = self.firewalls_of(machine)
        return not firewalls or any(
            rule["protocol"] == "tcp" and covers(rule["ports"], port)
            and source in rule["sources"].get("addresses", [])
            for firewall in firewalls for rule in firewall["inbound_rules"])

    def paged(self, request, key, items):
        assert int(request.query.get("per_page", 20)) <= 200
        number = int(request.query.get("page", 1))
        some, more = self.page(items, (number - 1) * PAGE)
        pages = {"pages": {"next": f"{self.url}{request.path}?page={number + 1}"}} if more else {}
        return {key: some, "links": pages, "meta": {"total": len(items)}}

    def all_tags(self):
        return sorted({*self.side("tag"), *self.plain_tags})

    def tag_make(self, name):
        require(re.fullmatch(r"[a-zA-Z0-9_:-]{1,255}", name), "Bad tag.")
        if ":gp-" in name:
            self.side("tag")[name] = True
        else:
            self.plain_tags.add(name)

    def tags_set(self, machine, tags):
        machine.tags = list(dict.fromkeys(tags))
        machine.labels = dict(tag.partition(":")[::2] for tag in machine.tags)

    def tags_of(self, machine):
        """With any that a test has put among its labels."""
        keys = {tag.partition(":")[0] for tag in machine.tags}
        return machine.tags + [f"{key}:{value}" for key, value in machine.labels.items() if key not in keys]

    def describe(self, machine):
        addresses = [{"ip_address": machine.private_address, "type": "private"},
                     {"ip_address": machine.address, "type": "public"}]
        return {"id": machine.id, "name": machine.name, "status": STATUSES[machine.phase], "locked": False,
                "memory": 4096, "vcpus": 2, "disk": 80, "created_at": self.timestamp(machine.created),
                "features": [], "backup_ids": [], "snapshot_ids": [], "image": {}, "next_backup_window": {},
                "volume_ids": [VOLUME for _ in machine.volumes], "size": size(machine.offer[0]),
                "size_slug": machine.offer[0], "region": region(machine.offer[1]),
                "networks": {"v4": [] if machine.phase == "booting" else addresses},
                "tags": self.tags_of(machine)}

    @route("GET", "/sizes")
    def sizes(self, request):
        return self.paged(request, "sizes", [size(slug) for slug in SIZES])

    @route("GET", "/droplets", "list")
    def droplets(self, request):
        gpus = request.query.get("type") == "gpus"
        return self.paged(request, "droplets", [self.describe(machine) for machine in self.listed()
                                                if machine.offer[0].startswith("gpu-") == gpus])

    @route("GET", "/droplets/{id}")
    def droplet(self, request, droplet_id):
        return {"droplet": self.describe(existing(self.find(droplet_id)))}

    @route("POST", "/droplets", "create")
    def create(self, request):
        body = request.json
        offer = (body["size"], body["region"])
        require(re.fullmatch(r"[a-zA-Z0-9.-]{0,254}[a-zA-Z0-9]", body["name"]), "Bad name.")
        require(body["image"] in IMAGES, "You specified an invalid image for Droplet creation.")
        require(len(body.get("user_data", "").encode()) <= 65536, "User data is too long.")
        key, = [self.side("key")[each] for each in body["ssh_keys"]]
        volumes = body.get("volumes", [])
        require(not volumes or (volumes == [VOLUME] and offer[1] == "tor1"
                                and not any(machine.volumes for machine in self.live())), "Bad volume.")
        require("vpc_uuid" not in body or (body["vpc_uuid"], offer[1]) == (VPC, "tor1"), "Bad VPC.")
        require(offer[1] in SIZES[offer[0]][4] and self.has_stock(offer),
                "Size is not available in this region.")
        for tag in body.get("tags", []):
            self.tag_make(tag)
        machine = self.rent(offer, name=body["name"], public_key=key["public_key"], image=body["image"],
                            script=body.get("user_data"), volumes=["datasets" for _ in volumes],
                            vpc=body.get("vpc_uuid"))
        self.tags_set(machine, body.get("tags", []))
        return Reply(202, {"droplet": self.describe(machine), "links": {"actions": []}})

    @route("DELETE", "/droplets/{id}", "delete")
    def delete(self, request, droplet_id):
        machine = existing(self.find(droplet_id))
        require(machine.phase != "booting", "Droplet already has a pending event.")
        machine.delete()
        return Reply(204)

    @route("POST", "/droplets/{id}/actions")
    def act(self, request, droplet_id):
        assert request.json == {"type": "power_on"}
        existing(self.find(droplet_id)).start()
        return Reply(201, {"action": {"id": 1, "type": "power_on", "status": "in-progress"}})

    @route("GET", "/account/keys")
    def keys(self, request):
        theirs = {"id": 512189, "name": "laptop", "public_key": "ssh-ed25519 AAAAtheirs"}
        return self.paged(request, "ssh_keys", [theirs, *self.side("key").values()])

    @route("POST", "/account/keys")
    def add_key(self, request):
        key = {"id": next(self.numbers), **request.json}
        self.side("key")[key["id"]] = key
        return Reply(201, {"ssh_key": key})

    @route("DELETE", "/account/keys/{id}")
    def delete_key(self, request, key_id):
        existing(self.side("key").pop(int(key_id), None))
        return Reply(204)

    @route("GET", "/tags")
    def tags(self, request):
        return self.paged(request, "tags", [{"name": name} for name in self.all_tags()])

    @route("POST", "/tags")
    def add_tag(self, request):
        self.tag_make(request.json["name"])
        return Reply(201, {"tag": request.json})

    @route("DELETE", "/tags/{name}")
    def delete_tag(self, request, name):
        existing(self.side("tag").pop(name, None))
        assert not any(name in machine.tags for machine in self.live()), "a Droplet loses its tag"
        return Reply(204)

    @route("POST", "/tags/{name}/resources")
    @route("DELETE", "/tags/{name}/resources")
    def tag_resources(self, request, name):
        existing(name in self.all_tags())
        for resource in request.json["resources"]:
            assert resource["resource_type"] == "droplet"
            machine = existing(self.find(resource["resource_id"]))
            others = [tag for tag in self.tags_of(machine) if tag != name]
            self.tags_set(machine, others + [name] * (request.method == "POST"))
        return Reply(204)

    def firewall_store(self, firewall_id, body):
        require(re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9.-]+", body["name"]), "Bad name.")
        require(set(body["tags"]) <= set(self.all_tags()), "No such tag.")
        for rule in body["inbound_rules"]:
            require(rule["protocol"] in ("tcp", "udp", "icmp"), "Bad protocol.")
            require(re.fullmatch(r"\d+(-\d+)?", rule["ports"]), "Bad ports.")
            for address in rule["sources"]["addresses"]:
                ipaddress.ip_network(address)
        self.side("firewall")[firewall_id] = {"id": firewall_id, "status": "succeeded", **body}
        return {"firewall": self.side("firewall")[firewall_id]}

    @route("GET", "/firewalls")
    def firewalls(self, request):
        return self.paged(request, "firewalls", list(self.side("firewall").values()))

    @route("POST", "/firewalls")
    def add_firewall(self, request):
        firewall_id = f"bb4b2611-3d72-467b-8602-{next(self.numbers):012}"
        return Reply(202, self.firewall_store(firewall_id, request.json))

    @route("PUT", "/firewalls/{id}")
    def replace_firewall(self, request, firewall_id):
        existing(self.side("firewall").get(firewall_id))
        return self.firewall_store(firewall_id, request.json)

    @route("DELETE", "/firewalls/{id}")
    def delete_firewall(self, request, firewall_id):
        existing(self.side("firewall").pop(firewall_id, None))
        return Reply(204)

    @route("GET", "/volumes")
    def volumes(self, request):
        return self.paged(request, "volumes", [{"id": VOLUME, "name": "datasets", "region": region("tor1")}])

    @route("GET", "/vpcs/{id}")
    def vpc(self, request, vpc_id):
        return {"vpc": existing(vpc_id == VPC and {"id": VPC, "name": "research", "region": "tor1"})}


class Test(suite.Suite):
    stub_class = DigitalOcean
    lacks = {"zones", "spot", "fabric", "reservation", "instance_profile", "disk", "state"}
    errors = [
        (refusal("Size is not available in this region."), "capacity"),
        (refusal("creating this/these droplet(s) will exceed your droplet limit"), "quota"),
        (refusal("Name is invalid"), "invalid"),
        (error(401, "unauthorized"), "credentials"),
        (error(403, "forbidden"), "credentials"),
    ]
    offers = [
        ({"gpus": "H100:8", "regions": ["tor1", "nyc2"]},
         [{"region": "tor1", "gpu_memory_mib": 81920, "price_microusd": 23920000, "stock": None},
          {"region": "nyc2"}]),
        ({"gpus": "L40S"}, [{"stock": suite.SOLD_OUT}]),
        ({"gpus": "H100:8", "subnet": VPC}, [{"region": "tor1"}]),
        ({"instance_type": "s-2vcpu-4gb"}, [{"gpu": None, "price_microusd": 35710}]),
    ]
    instance = {"region": "nyc2", "gpu": "H100", "gpu_count": 8, "price_microusd": 23920000}

    def test_each_size_gets_its_image_and_is_found_in_its_list(self):
        for slug, image in [("gpu-h100x8-640gb", "gpu-h100x8-base"), ("gpu-h100x1-80gb", "gpu-h100x1-base"),
                            ("gpu-mi300x1-192gb", "gpu-amd-base"), ("s-2vcpu-4gb", "ubuntu-24-04-x64")]:
            self.cluster = {"instance_type": slug}
            self.apply()
            self.assertEqual(self.stub.machines[-1].image, image)
            self.user.lose_journal()
            self.user.run("destroy", "--yes", "--adopt")
            self.assertEqual(self.stub.leftovers(), [])

    def test_a_vpc_a_volume_and_an_image_id_are_used(self):
        self.apply(subnet=VPC, image="7555620", volumes={VOLUME: "/data"})
        machine, = self.stub.machines
        self.assertEqual((machine.vpc, machine.image), (VPC, 7555620))
        self.assertIn("attach '/dev/disk/by-id/scsi-0DO_Volume_datasets' '/data'", machine.script)

    def test_a_missing_volume_or_vpc_is_named(self):
        self.assertIn("no volume other", self.apply(volumes={"other": "/data"}, status=2).stderr)
        self.assertIn("no VPC other", self.apply(subnet="other", status=2).stderr)
        self.assertEqual(self.stub.leftovers(), [])

    def test_nodes_reach_each_other_and_the_internet_and_a_rule_made_by_hand_goes(self):
        self.apply(nodes=2)
        first, second = self.stub.machines
        self.assertTrue(self.stub.admits(first, 29500, f"{second.private_address}/32"))
        self.assertFalse(self.stub.admits(first, 29500, "0.0.0.0/0"))
        firewall, = self.stub.firewalls_of(first)
        self.assertEqual({rule["protocol"] for rule in firewall["outbound_rules"]}, {"tcp", "udp", "icmp"})
        firewall["inbound_rules"].append({"protocol": "tcp", "ports": "80", "sources": {"tags": ["web"]}})
        self.apply(nodes=2)
        self.assertNotIn("web", str(self.stub.firewalls_of(first)))

    def test_a_droplet_that_was_turned_off_is_turned_on(self):
        self.apply()
        self.stub.machines[0].enter("stopped")
        self.apply()
        self.assertEqual(self.phases(), ["running"])
        self.assertIn("bills a stopped node in full", self.apply(state="stopped", status=None).stderr)

    def test_doctls_token_is_used_only_for_its_default_context(self):
        del self.user.env["DIGITALOCEAN_TOKEN"]
        self.user.env["XDG_CONFIG_HOME"] = str(self.user.directory)
        (self.user.directory / "doctl").mkdir()
        self.user.write(f"access-token: {SECRET}\ncontext: team\n", "doctl/config.yaml")
        self.assertIn("doctl auth token", self.apply(status=2).stderr)
        self.assertEqual(self.stub.exchanges, [])
        self.user.write(f"access-token: {SECRET}\ncontext: default\n", "doctl/config.yaml")
        self.apply()

    def test_a_firewall_that_lost_its_tag_or_has_a_twin_is_corrected(self):
        self.apply(ports=[{"port": 8080, "from": "0.0.0.0/0"}])
        machine, = self.stub.machines
        firewall, = self.stub.firewalls_of(machine)
        self.stub.firewall_store("twin", {key: firewall[key] for key in ("name", "tags", "inbound_rules")})
        self.apply()
        self.assertFalse(self.stub.admits(machine, 8080, "0.0.0.0/0"))
        for firewall in self.stub.firewalls_of(machine):
            firewall["tags"] = []
        self.apply()
        self.assertFalse(self.stub.admits(machine, 8080, "0.0.0.0/0"))
        self.destroy()
