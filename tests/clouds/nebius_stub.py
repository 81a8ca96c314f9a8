"""Nebius's REST gateway. Its messages follow the vendor's protobuf files; its paths are second-hand.

The paths that change a security group or an instance's labels are by analogy with the others.
"""
import ipaddress
import json

from tests.clouds import tokens
from tests.clouds.stub import Reply, route

TENANT, ACCOUNT, FILE_SYSTEM = "tenant-e00a", "serviceaccount-e00a", "computefilesystem-e01a"
NORTH, WEST = "project-e00a", "project-e01a"
PLATFORMS = {  # presets with dollars an hour, and the fabric in each project
    "gpu-h100-sxm": ({"1gpu-16vcpu-200gb": 2.95, "8gpu-128vcpu-1600gb": 23.6},
                     {NORTH: "fabric-2", WEST: "fabric-5"}),
    "gpu-b200-sxm": ({"8gpu-160vcpu-1792gb": 44}, {WEST: "fabric-9"}),
    "gpu-rtx6000": ({"1gpu-24vcpu-218gb": 1.8}, {NORTH: ""}),
}
STATES = {"booting": "STARTING", "running": "RUNNING", "stopping": "STOPPING", "stopped": "STOPPED",
          "deleting": "DELETING", "failed": "ERROR"}
HTTP = {3: 400, 5: 404, 6: 409, 7: 403, 8: 429, 9: 400, 10: 409, 13: 500, 16: 401}


def status(code, detail=None, message="Refused."):
    details = [{"@type": "type.googleapis.com/nebius.common.v1.ServiceError", "service": "compute",
                detail: {}}]
    return {"code": code, "message": message, **({"details": details} if detail else {})}


def error(code, *rest):
    return Reply(HTTP[code], status(code, *rest))


def require(condition, message):
    if not condition:
        raise error(3, "badRequest", message)


def existing(found):
    if not found:
        raise error(5, "resourceNotFound")
    return found


def gpu_count(preset):
    return int(preset.partition("gpu")[0])


class Nebius(tokens.OperationStub):
    type = "nebius"
    token_seconds, lag_seconds = 12 * 3600, 0
    failed_creates_stay = False

    def populate(self):
        super().populate()
        self.projects = {NORTH: "eu-north1", WEST: "eu-west1"}

    def key_file(self, key="registered"):
        return json.dumps({"subject-credentials": {"alg": "RS256", "private-key": tokens.rsa_key(key)[0],
                                                   "kid": "publickey-1", "iss": ACCOUNT, "sub": ACCOUNT}})

    def credentials(self, home):
        (home / ".nebius").mkdir()
        (home / ".nebius/credentials.json").write_text(self.key_file())
        return {}

    def settings(self):
        return {**super().settings(), "token_endpoint": self.url + "/oauth2/token/exchange"}

    def authorize(self, request):
        if not self.has_token(request):
            raise error(16)

    def throttled(self):
        return error(8, "tooManyRequests")

    def broken(self):
        return error(13, "internalError")

    def machine_id(self, number):
        return f"computeinstance-e00{number}"

    def preempt(self, machine):
        machine.enter("stopped")

    def rules(self, machine, direction):
        groups = [group["id"] for group in machine.spec["networkInterfaces"][0]["securityGroups"]]
        return [rule["spec"] for rule in self.side("security-rules").values()
                if rule["metadata"]["parentId"] in groups and direction in rule["spec"]]

    def admits(self, machine, port, source):
        return any(rule["protocol"] in ("TCP", "ANY")
                   and port in rule["ingress"].get("destinationPorts", [port])
                   and {source, "0.0.0.0/0"} & set(rule["ingress"].get("sourceCidrs", [source]))
                   for rule in self.rules(machine, "ingress"))

    @route("POST", "/oauth2/token/exchange", "login")
    def exchange(self, request):
        form, urn = request.form, "urn:ietf:params:oauth:"
        assert (form["grant_type"], form["requested_token_type"], form["subject_token_type"]) == (
            urn + "grant-type:token-exchange", urn + "token-type:access_token", urn + "token-type:jwt")
        claims = tokens.jwt_claims(form["subject_token"], "publickey-1")
        good = claims and claims["iss"] == claims["sub"] == ACCOUNT and 0 < claims["exp"] - self.now() <= 301
        return self.issue_token() if good else error(16)

    def paged(self, request, items):
        page, following = self.page(items, request.query.get("pageToken"))
        return {**({"items": page} if page else {}),
                **({"nextPageToken": str(following)} if following else {})}

    def children(self, request, items):
        parent = request.query["parentId"]
        existing(parent in [TENANT, *self.projects, *self.side("security-groups")])
        return self.paged(request, [item for item in items if item["metadata"]["parentId"] == parent])

    @route("GET", "/iam/v1/tenants")
    def tenants(self, request):
        return self.paged(request, [{"metadata": {"id": TENANT}}])

    @route("GET", "/iam/v1/projects/{id}")
    def project(self, request, project):
        return {"metadata": {"id": project, "parentId": TENANT},
                "status": {"region": existing(self.projects.get(project)), "containerState": "ACTIVE"}}

    @route("GET", "/iam/v1/projects")
    def project_list(self, request):
        return self.children(request, [self.project(request, project) for project in self.projects])

    @route("GET", "/compute/v1/platforms")
    def platforms(self, request):
        return self.children(request, [
            {"metadata": {"name": name, "parentId": project},
             "status": {"allowedForPreemptibles": True} if "h100" in name else {},
             "spec": {"presets": [{"name": preset, "resources": {"gpuCount": gpu_count(preset)},
                                   **({"allowGpuClustering": True} if gpu_count(preset) == 8 else {})}
                                  for preset in presets]}}
            for name, (presets, fabrics) in PLATFORMS.items() for project in fabrics])

    @route("GET", "/capacity/v1/resource-advice")
    def advice(self, request):
        def level(name):
            return {"dataState": "DATA_STATE_FRESH", "limit": 32,
                    **({} if "b200" in name else {"available": 4})}
        return self.children(request, [
            {"metadata": {"parentId": TENANT},
             "status": {"onDemand": level(name), "preemptible": {"dataState": "DATA_STATE_STALE"}},
             "spec": {"region": self.projects[project], "fabric": fabric,
                      "computeInstance": {"platform": name, "preset": {"name": preset}}}}
            for name, (presets, fabrics) in PLATFORMS.items()
            for preset in presets for project, fabric in fabrics.items()])

    @route("POST", "/billing/v1/calculator/estimate-batch")
    def estimate(self, request):
        def cost(asked):
            assert asked["@type"] == "type.googleapis.com/nebius.compute.v1.CreateInstanceRequest"
            existing(asked["metadata"]["parentId"] in self.projects)
            resources = asked["spec"]["resources"]
            dollars = PLATFORMS[resources["platform"]][0][resources["preset"]]
            share = 0.5 if "preemptible" in asked["spec"] else 1
            return {"general": {"total": {"cost": str(dollars * share)}}}
        assert request.json["filterAggregationUnit"]["filterAggregationUnitValues"] == [
            "FILTER_AGGREGATION_UNIT_HOUR"]
        return {"resourceCosts": [cost(each["spec"]) for each in request.json["resourceSpecs"]]}

    @route("GET", "/vpc/v1/subnets")
    def subnets(self, request):
        return self.children(request, [
            {"metadata": {"id": f"vpcsubnet-{project}-{name}", "name": name, "parentId": project},
             "spec": {"networkId": f"vpcnetwork-{project}-{name}"}, "status": {"state": "READY"}}
            for project in self.projects for name in ("lab", "default-subnet-x")])

    @route("GET", "/compute/v1/filesystems")
    def file_systems(self, request):
        return self.children(request, [
            {"metadata": {"id": FILE_SYSTEM, "name": "datasets", "parentId": WEST}}])

    def change(self, request, change):
        kind = request.path.split("/")[3]
        name = self.operate(request.headers["X-Idempotency-Key"], kind, change)
        return self.poll(request, None, kind, name)

    @route("GET", "/{service}/v1/{kind}/operations/{id}")
    def poll(self, request, service, kind, name):
        target, end, fault = existing(self.operations.get((kind, name)))
        return {"id": name, "resourceId": target, **({"status": fault or {}} if self.now() >= end else {})}

    @route("GET", "/compute/v1/instances/operations/{id}", "list")
    def poll_instance(self, request, name):
        return self.poll(request, None, "instances", name)

    def describe(self, machine):
        nic = {"ipAddress": {"address": machine.private_address + "/32"}}
        if machine.phase == "running" and "publicIpAddress" in machine.spec["networkInterfaces"][0]:
            nic["publicIpAddress"] = {"address": machine.address + "/32"}
        state = {"state": STATES[machine.phase], "networkInterfaces": [nic]}
        if machine.phase == "booting" and self.now() < machine.created + self.boot_seconds / 2:
            state.update(state="STOPPED", reconciling=True)
        return {"metadata": {"id": machine.id, "parentId": machine.offer[0], "name": machine.name,
                             "labels": machine.labels, "resourceVersion": "1",
                             "createdAt": self.timestamp(machine.created)},
                "spec": machine.spec, "status": state}

    @route("GET", "/compute/v1/instances", "list")
    def instances(self, request):
        return self.children(request, [self.describe(machine) for machine in self.listed()])

    @route("GET", "/compute/v1/instances/{id}")
    def instance(self, request, machine_id):
        return self.describe(existing(self.find(machine_id)))

    def launch(self, metadata, spec):
        project, (nic,), resources = metadata["parentId"], spec["networkInterfaces"], spec["resources"]
        presets, fabrics = PLATFORMS[resources["platform"]]
        disk = spec["bootDisk"]["managedDisk"]["spec"]
        require(resources["preset"] in presets and project in fabrics, "No such preset.")
        require(nic["name"] and "ipAddress" in nic and project in nic["subnetId"], "Bad interface.")
        require(int(disk["sizeGibibytes"]) >= 40 and disk["type"] == "NETWORK_SSD", "Bad disk.")
        require(len(spec["cloudInitUserData"]) <= 32768, "Too much user data.")
        require("preemptible" not in spec or spec["recoveryPolicy"] == "FAIL", "Spot cannot recover.")
        for group in nic["securityGroups"]:
            network = existing(self.side("security-groups").get(group["id"]))["spec"]["networkId"]
            require(network == nic["subnetId"].replace("subnet", "network", 1), "Another network's group.")
        if "gpuCluster" in spec:
            cluster = existing(self.side("gpu-clusters").get(spec["gpuCluster"]["id"]))
            require(cluster["spec"]["infinibandFabric"] == fabrics[project], "Another fabric.")
        for each in spec.get("filesystems", []):
            existing(each["existingFilesystem"]["id"] == FILE_SYSTEM and project == WEST)
        if any((other.name, other.offer[0]) == (metadata["name"], project) for other in self.live()):
            raise error(6, "resourceAlreadyExists")
        offer = (project, resources["platform"], resources["preset"])
        fault = None if self.has_stock(offer) else status(8, "notEnoughResources")
        if fault and not self.failed_creates_stay:
            return self.machine_id(0), 5, fault
        header, config = spec["cloudInitUserData"].split("\n", 1)
        assert header == "#cloud-config"
        config = json.loads(config)
        machine = self.rent(offer, name=metadata["name"], labels=metadata["labels"], spec=spec,
                            spot="preemptible" in spec, script="\n".join(config.get("runcmd", [])),
                            public_key=config["users"][0]["ssh_authorized_keys"][0],
                            volumes=["datasets" for _ in spec.get("filesystems", [])])
        if fault:
            machine.enter("stopped")
        return machine.id, self.boot_seconds, fault

    @route("POST", "/compute/v1/instances", "create")
    def create(self, request):
        return self.change(request, lambda: self.launch(request.json["metadata"], request.json["spec"]))

    def act(self, request, machine_id, action):
        def change():
            machine = existing(self.find(machine_id))
            if machine.phase in ("booting", "stopping", "deleting"):
                raise error(10, "operationConflict")
            return machine.id, self.delete_seconds, action(machine)
        return self.change(request, change)

    @route("DELETE", "/compute/v1/instances/{id}", "delete")
    def delete(self, request, machine_id):
        return self.act(request, machine_id, lambda machine: machine.delete())

    @route("POST", "/compute/v1/instances/stop")
    def stop(self, request):
        return self.act(request, request.json["id"], lambda machine: machine.stop())

    @route("POST", "/compute/v1/instances/start")
    def start(self, request):
        return self.act(request, request.json["id"], lambda machine: (
            machine.start() if self.has_stock(machine.offer) else status(9, None, "Not enough resources")))

    @route("PUT", "/compute/v1/instances/{id}")
    def update(self, request, machine_id):
        def replace(machine):
            assert request.json["spec"] == machine.spec, "an update replaces the whole"
            metadata = request.json["metadata"]
            machine.name, machine.labels = metadata["name"], metadata["labels"]
        return self.act(request, machine_id, replace)

    @route("GET", "/vpc/v1/security-groups")
    @route("GET", "/vpc/v1/security-rules")
    @route("GET", "/compute/v1/gpu-clusters")
    def side_list(self, request):
        return self.children(request, self.side(request.path.split("/")[3]).values())

    @route("POST", "/vpc/v1/security-groups")
    @route("POST", "/vpc/v1/security-rules")
    @route("POST", "/compute/v1/gpu-clusters")
    def add_side(self, request):
        kind, body = request.path.split("/")[3], request.json
        metadata, ingress = body["metadata"], body["spec"].get("ingress", {})

        def change():
            parents = self.side("security-groups") if "rules" in kind else self.projects
            existing(metadata["parentId"] in parents)
            require(all(len(each) <= 8 for each in ingress.values()), "At most 8.")
            for source in ingress.get("sourceCidrs", []):
                ipaddress.IPv4Network(source)
            if any(metadata.items() <= other["metadata"].items() for other in self.side(kind).values()):
                raise error(6, "resourceAlreadyExists")
            metadata["id"] = f"{kind}-{next(self.numbers)}"
            self.side(kind)[metadata["id"]] = body
            return metadata["id"], 1, None
        return self.change(request, change)

    @route("DELETE", "/vpc/v1/security-groups/{id}")
    @route("DELETE", "/vpc/v1/security-rules/{id}")
    @route("DELETE", "/compute/v1/gpu-clusters/{id}")
    def delete_side(self, request, side_id):
        def change():
            if any(json.dumps(side_id) in json.dumps(machine.spec) for machine in self.live()):
                raise error(9, "resourceConflict")
            existing(self.side(request.path.split("/")[3]).pop(side_id, None))
            return side_id, 1, None
        return self.change(request, change)
