"""Google Compute Engine, with its token service, its price catalogue and a metadata server."""
import json
import re

from tests.clouds import tokens
from tests.clouds.stub import SECRET, Reply, route

PROJECT, EMAIL = "demo-project", "robot@demo-project.iam.gserviceaccount.com"
API = f"/compute/v1/projects/{PROJECT}"
LINK = "https://www.googleapis.com" + API
VM = API + "/zones/{zone}/instances/{name}"
NAME = "[a-z]([-a-z0-9]{0,61}[a-z0-9])?"
A, B, EUROPE = ZONES = ["us-central1-a", "us-central1-b", "europe-west4-a"]
TYPES = {  # accelerator, how many, cores, GiB, local SSDs, zones
    "a3-highgpu-8g": ("nvidia-h100-80gb", 8, 208, 1872, 16, ZONES),
    "a3-highgpu-1g": ("nvidia-h100-80gb", 1, 26, 234, 2, [A]),
    "a4-highgpu-8g": ("nvidia-b200", 8, 224, 3968, 32, [B]),
    "n1-standard-8": (None, 0, 8, 30, 0, [A, B]),
}
SKUS = {
    "Nvidia H100 80GB GPU running in Americas": 10, "A3 Instance Core running in Americas": 0.025,
    "A3 Instance Ram running in Americas": 0.002, "SSD backed Local Storage": 0.073,
    "Nvidia H100 80GB GPU attached to Spot Preemptible VMs running in Americas": 2,
    "Nvidia H100 80GB GPU attached to DWS Defined Duration VMs running in Americas": 4,
    "Commitment v1: Nvidia H100 80GB GPU running in Americas for 1 Year": 7,
    "Spot Preemptible A4 Nvidia B200 (1 gpu slice) running in Americas": 4.95,
}
STATUSES = {"booting": "STAGING", "running": "RUNNING", "stopping": "STOPPING", "stopped": "TERMINATED",
            "deleting": "STOPPING"}
DEFAULT_SSH = {"name": "default-allow-ssh", "network": LINK + "/global/networks/default", "priority": 65534,
               "allowed": [{"IPProtocol": "tcp", "ports": ["22"]}], "sourceRanges": ["0.0.0.0/0"]}
OWN_SUBNETS = {"default": "default", "lab": "lab-net"}  # to their networks


def error(status, reason, message="Refused."):
    return Reply(status, {"error": {"code": status, "message": message,
                                    "errors": [{"domain": "global", "reason": reason, "message": message}]}})


def failure(code, message="Failed."):
    return {"errors": [{"code": code, "message": message}]}


def require(condition, message):
    if not condition:
        raise error(400, "invalid", message)


def existing(found):
    if not found:
        raise error(404, "notFound")
    return found


def last(link):
    return link.rpartition("/")[2]


def matches(item, expression):
    if not expression:
        return True
    field, operator, value = expression.split(" ", 2)
    actual = item.get("labels", {}).get(field[7:], "") if field.startswith("labels.") else item[field]
    return re.fullmatch({"eq": value.strip('"'), "=": re.escape(value.strip('"'))}[operator], actual)


def labels_read(labels):
    require(all(re.fullmatch("[a-z][-_a-z0-9]{0,62}", key) and re.fullmatch("[-_a-z0-9]{0,63}", value)
                for key, value in labels.items()), "Bad label.")
    return labels


class Gcp(tokens.OperationStub):
    type = "gcp"
    schema = "gcp-compute-discovery.json"
    differences = {
        r"^\w+ /(token|computeMetadata/|v1/services/)": "Tokens and prices are other services'.",
        r"^GET \S+/(aggregated/(disks|subnetworks)|global/networks): no such":
            "The trimmed document leaves out these lists.",
    }
    lag_seconds, unreachable = 0, None

    def key_file(self):
        return {"type": "service_account", "project_id": PROJECT, "client_email": EMAIL,
                "private_key_id": "k1", "private_key": tokens.rsa_key("registered")[0],
                "token_uri": self.url + "/token"}

    def credentials(self, home):
        (home / "gcp.json").write_text(json.dumps(self.key_file()))
        return {"GOOGLE_APPLICATION_CREDENTIALS": str(home / "gcp.json")}

    def settings(self):
        return {"type": "gcp", "endpoint": self.url + "/compute/v1", "token_endpoint": self.url + "/token",
                "billing_endpoint": self.url + "/v1"}

    def authorize(self, request):
        if not self.has_token(request):
            raise error(401, "authError")

    def throttled(self):
        return error(403, "rateLimitExceeded")

    def broken(self):
        return error(503, "backendError")

    def machine_id(self, number):
        return str(2 ** 63 + number)

    def admits(self, machine, port, source):
        def applies(rule):
            what, = rule.get("allowed") or rule["denied"]
            ports = [[int(end) for end in each.split("-")] for each in what.get("ports", ["0-65535"])]
            return (last(rule["network"]) == machine.network and what["IPProtocol"] in ("tcp", "all")
                    and set(rule.get("targetTags", machine.tags)) & set(machine.tags)
                    and {source, "0.0.0.0/0"} & {*rule.get("sourceRanges", []), *rule.get("sourceTags", [])}
                    and any(ends[0] <= port <= ends[-1] for ends in ports))
        rules = filter(applies, [DEFAULT_SSH, *self.side("firewalls").values()])
        return min(((rule["priority"], "allowed" in rule) for rule in rules), default=(0, False))[1]

    @route("POST", "/token", "login")
    def token(self, request):
        form = request.form
        if form["grant_type"] == "refresh_token":
            good = (form["client_id"], form["client_secret"], form["refresh_token"]) == (
                "client", SECRET, SECRET)
        else:
            assert form["grant_type"] == "urn:ietf:params:oauth:grant-type:jwt-bearer"
            claims = tokens.jwt_claims(form["assertion"], "k1")
            good = claims and claims["iat"] <= self.now() + 1 < claims["exp"] <= claims["iat"] + 3600 and (
                claims["iss"], claims["aud"], claims["scope"]) == (
                EMAIL, "https://oauth2.googleapis.com/token",
                "https://www.googleapis.com/auth/cloud-platform")
        return self.issue_token() if good else Reply(400, {"error": "invalid_grant"})

    @route("GET", "/computeMetadata/v1/instance/service-accounts/default/token", "login")
    @route("GET", "/computeMetadata/v1/project/project-id", "login")
    def metadata(self, request):
        assert request.headers["Metadata-Flavor"] == "Google" and "Authorization" not in request.headers
        return self.issue_token() if request.path.endswith("token") else PROJECT.encode()

    @route("GET", "/v1/services/6F81-5844-456A/skus")
    def skus(self, request):
        def sku(description, price):
            rate = {"unitPrice": {"units": str(int(price)), "nanos": round(price % 1 * 1e9)}}
            return {"description": description, "serviceRegions": ["us-central1", "us-east1"],
                    "pricingInfo": [{"pricingExpression": {"tieredRates": [rate]}}]}
        items, following = self.page(list(SKUS.items()), request.query.get("pageToken"))
        return {"skus": [sku(*item) for item in items], "nextPageToken": str(following or "")}

    def paged(self, request, kind, items):
        chosen = [item for item in items if matches(item, request.query.get("filter"))]
        page, following = self.page(chosen, request.query.get("pageToken"))
        return {"kind": f"compute#{kind}List", **({"items": page} if page else {}),
                **({"nextPageToken": str(following)} if following else {})}

    def aggregated(self, request, kind, items):
        reply = self.paged(request, kind[:-1] + "Aggregated", items)
        scopes = {"zones/asia-east1-a": {"warning": {"code": "NO_RESULTS_ON_PAGE"}}}
        for item in reply.get("items", []):
            scope = f"zones/{last(item['zone'])}" if "zone" in item else f"regions/{last(item['region'])}"
            scopes.setdefault(scope, {kind: []})[kind].append(item)
        if self.unreachable:
            scopes[f"zones/{self.unreachable}"] = {"warning": {"code": "UNREACHABLE"}}
        return {**reply, "items": scopes}

    @route("GET", API + "/aggregated/machineTypes")
    def machine_types(self, request):
        return self.aggregated(request, "machineTypes", [
            {"name": name, "zone": zone, "guestCpus": cores, "memoryMb": memory * 1024,
             **({"accelerators": [{"guestAcceleratorType": gpu, "guestAcceleratorCount": count}],
                 "bundledLocalSsds": {"partitionCount": ssds}} if gpu else {})}
            for name, (gpu, count, cores, memory, ssds, zones) in TYPES.items() for zone in zones])

    @route("GET", API + "/aggregated/acceleratorTypes")
    def accelerator_types(self, request):
        return self.aggregated(request, "acceleratorTypes", [
            {"name": name, "zone": f"{LINK}/zones/{zone}", "maximumCardsPerInstance": 4}
            for name, zone in [("nvidia-tesla-t4", A), ("nvidia-tesla-t4-vws", B)]])

    @route("GET", API + "/aggregated/disks")
    def disks(self, request):
        return self.aggregated(request, "disks", [{"name": "datasets", "zone": f"{LINK}/zones/{B}"}])

    def change(self, request, change):
        scope = re.match("/(global|[a-z]+/[^/]+)", request.path[len(API):])[1]
        return self.operation(scope, self.operate(request.query["requestId"], scope, change))

    def operation(self, scope, name):
        target, end, fault = existing(self.operations.get((scope, name)))
        done = self.now() >= end
        return {"name": name, "targetId": target, "status": "DONE" if done else "RUNNING",
                **({"error": fault} if done and fault else {})}

    @route("GET", API + "/zones/{zone}/operations/{name}", "list")
    @route("GET", API + "/regions/{region}/operations/{name}")
    @route("GET", API + "/global/operations/{name}")
    def poll(self, request, *parts):
        return self.operation(request.path[len(API) + 1:].partition("/operations/")[0], parts[-1])

    def describe(self, machine):
        kind, zone = machine.offer
        gpu, count = TYPES[kind][:2]
        subnet = last(machine.body["networkInterfaces"][0].get("subnetwork", "default"))
        nic = {"networkIP": machine.private_address,
               "subnetwork": f"{LINK}/regions/{zone[:-2]}/subnetworks/{subnet}"}
        if machine.phase == "running" and "accessConfigs" in machine.body["networkInterfaces"][0]:
            nic["accessConfigs"] = [{"natIP": machine.address}]
        built_in = {"guestAccelerators": [{"acceleratorType": f"{LINK}/zones/{zone}/acceleratorTypes/{gpu}",
                                           "acceleratorCount": count}]} if gpu else {}
        return {**machine.body, **built_in, "id": machine.id, "zone": f"{LINK}/zones/{zone}",
                "status": STATUSES[machine.phase], "machineType": f"{LINK}/zones/{zone}/machineTypes/{kind}",
                "labels": machine.labels, "labelFingerprint": f"{hash(str(machine.labels)):x}",
                "networkInterfaces": [nic], "creationTimestamp": self.timestamp(machine.created)}

    @route("GET", API + "/aggregated/instances", "list")
    def instances(self, request):
        return self.aggregated(request, "instances", [self.describe(machine) for machine in self.listed()])

    def network_of(self, nic, zone):
        if "subnetwork" not in nic:
            return existing(last(nic["network"]) == "default" and "default")
        require(f"regions/{zone[:-2]}/" in nic["subnetwork"], "The subnet is in another region.")
        name = last(nic["subnetwork"])
        network = OWN_SUBNETS.get(name) or last(existing(self.side("subnetworks").get(name))["network"])
        profile = self.side("networks").get(network, {}).get("networkProfile", "")
        require((nic.get("nicType") == "MRDMA") == (last(profile) == f"{zone}-vpc-roce"), "Wrong profile.")
        return network

    def insert(self, zone, body):
        kind, scheduling, (boot, *volumes) = last(body["machineType"]), body["scheduling"], body["disks"]
        spot = scheduling.get("provisioningModel") == "SPOT"
        tags, metadata = body["tags"]["items"], {e["key"]: e["value"] for e in body["metadata"]["items"]}
        networks = [self.network_of(nic, zone) for nic in body["networkInterfaces"]]
        require(all(re.fullmatch(NAME, name) for name in [body["name"], *tags]), "Bad name.")
        require(zone in TYPES[kind][5], "No such machine type.")
        require(scheduling.get("onHostMaintenance") == "TERMINATE" or not (
            TYPES[kind][0] or "guestAccelerators" in body), "GPUs cannot migrate.")
        require(not (spot and scheduling.get("automaticRestart")), "Spot cannot restart.")
        if kind.startswith("a4"):
            require(last(boot["initializeParams"]["diskType"]) == "hyperdisk-balanced", "Wrong disk.")
            require(scheduling.get("provisioningModel") in ("SPOT", "RESERVATION_BOUND"), "Not on demand.")
        for volume in volumes:
            existing(volume["source"].endswith(f"zones/{B}/disks/datasets") and zone == B)
            assert not volume.get("autoDelete") and volume["deviceName"] in metadata["user-data"]
        if any((other.name, other.offer[1]) == (body["name"], zone) for other in self.live()):
            raise error(409, "alreadyExists")
        if not self.has_stock((kind, zone)):
            return "1", 5, failure("ZONE_RESOURCE_POOL_EXHAUSTED")
        if not boot.get("autoDelete"):
            self.side("disks")[body["name"]] = boot
        machine = self.rent((kind, zone), name=body["name"], body=body, spot=spot, tags=tags,
                            labels=labels_read(body["labels"]), script=metadata.get("user-data"),
                            public_key=metadata["ssh-keys"].removeprefix("ubuntu:"), network=networks[0],
                            volumes=[last(volume["source"]) for volume in volumes])
        return machine.id, self.boot_seconds, None

    @route("POST", API + "/zones/{zone}/instances", "create")
    def create(self, request, zone):
        return self.change(request, lambda: self.insert(zone, request.json))

    def act(self, request, zone, name, action):
        def change():
            machine, = existing([each for each in self.live()
                                 if name in (each.id, each.name) and each.offer[1] == zone])
            if machine.phase in ("booting", "deleting"):
                raise error(400, "resourceNotReady")
            action(machine)
            return machine.id, self.delete_seconds, None
        return self.change(request, change)

    @route("DELETE", VM, "delete")
    def delete(self, request, zone, name):
        return self.act(request, zone, name, lambda machine: machine.delete())

    @route("POST", VM + "/start")
    def start(self, request, zone, name):
        return self.act(request, zone, name, lambda machine: machine.start())

    @route("POST", VM + "/stop")
    def stop(self, request, zone, name):
        require("discardLocalSsd" in request.query, "It has local SSDs.")
        return self.act(request, zone, name, lambda machine: machine.stop())

    @route("GET", VM)
    def get(self, request, zone, name):
        return self.describe(existing(self.find(name)))

    @route("POST", VM + "/setLabels")
    def set_labels(self, request, zone, name):
        def relabel(machine):
            if request.json["labelFingerprint"] != self.describe(machine)["labelFingerprint"]:
                raise error(412, "conditionNotMet")
            machine.labels = labels_read(request.json["labels"])
        return self.act(request, zone, name, relabel)

    @route("GET", API + "/global/firewalls")
    def firewalls(self, request):
        return self.paged(request, "firewall", [DEFAULT_SSH, *self.side("firewalls").values()])

    @route("GET", API + "/global/networks")
    def networks(self, request):
        return self.paged(request, "network", [{"name": "default"}, *self.side("networks").values()])

    @route("GET", API + "/aggregated/subnetworks")
    def subnets(self, request):
        return self.aggregated(request, "subnetworks", self.side("subnetworks").values())

    @route("GET", API + "/regions/{region}/subnetworks/{name}")
    def subnet(self, request, region, name):
        return {"name": name, "network": f"{LINK}/global/networks/{existing(OWN_SUBNETS.get(name))}"}

    @route("POST", API + "/global/firewalls")
    @route("POST", API + "/global/networks")
    @route("POST", API + "/regions/{region}/subnetworks")
    def add_side(self, request, region=None):
        kind, body = last(request.path), request.json

        def change():
            require(re.fullmatch(NAME, body["name"]), "Bad name.")
            if body["name"] in self.side(kind):
                raise error(409, "alreadyExists")
            if kind != "networks":
                existing(last(body["network"]) in [*OWN_SUBNETS.values(), *self.side("networks")])
                body["network"] = f"{LINK}/global/networks/{last(body['network'])}"
            if kind == "firewalls":
                body.setdefault("priority", 1000)
            if region:
                body["region"] = f"{LINK}/regions/{region}"
                require(all(other["ipCidrRange"] != body["ipCidrRange"] or other["network"] != body["network"]
                            for other in self.side(kind).values()), "The ranges overlap.")
            self.side(kind)[body["name"]] = body
            return "1", 1, None
        return self.change(request, change)

    @route("DELETE", API + "/global/firewalls/{name}")
    @route("DELETE", API + "/global/networks/{name}")
    @route("DELETE", API + "/regions/{region}/subnetworks/{name}")
    def delete_side(self, request, *parts):
        kind, name = request.path.split("/")[-2:]

        def change():
            existing(self.side(kind).get(name))
            users = [*self.side("firewalls").values(), *self.side("subnetworks").values(),
                     *(nic for machine in self.live() for nic in machine.body["networkInterfaces"])]
            if any(last(user.get(kind[:-1], "")) == name for user in users):
                return "1", 1, failure("RESOURCE_IN_USE_BY_ANOTHER_RESOURCE")
            del self.side(kind)[name]
            return "1", 1, None
        return self.change(request, change)
