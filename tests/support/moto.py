"""moto as a stand-in for AWS, in a network namespace with no route out.

    moto = Moto()              # once: it takes seconds, and moves this process into the namespace
    moto.reset()               # between tests
    user.env.update(moto.env)  # gpuprov then reaches moto through the proxy, with a checked key

The proxy records what gpuprov asks in `requests`, and calls `before` and `after` around each. What
a test asks by the methods here goes straight to moto and is not recorded. moto invents addresses,
public ones included: never connect to them.
"""
import ctypes
import dataclasses
import datetime
import hashlib
import hmac
import http.client
import http.server
import json
import os
import shutil
import subprocess
import tempfile
import threading
import urllib.parse
import xml.etree.ElementTree as ElementTree

from tests.support.program import RIGS, need, wait_until

SERVER = RIGS / "moto" / "bin" / "moto_server"
MOTO_PORT = 5000  # nothing else listens in a new namespace
REGION = "us-east-1"
ACCOUNT = "123456789012"
VERSIONS = {"ec2": "2016-11-15", "iam": "2010-05-08", "sts": "2011-06-15"}
ALLOW_ALL = json.dumps({"Version": "2012-10-17",
                        "Statement": [{"Effect": "Allow", "Action": "*", "Resource": "*"}]})
CLONE_NEWNET = 0x40000000


def isolate():
    """Leaves this thread, and all that it starts, with loopback alone."""
    need(os.geteuid() == 0, "root")
    need(ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0, "a network namespace")
    ip = shutil.which("ip", path="/usr/sbin:/usr/bin:/sbin:/bin")
    need(ip, "iproute2")
    subprocess.run([ip, "link", "set", "lo", "up"], check=True, timeout=10)


def exchange(method, path, body, headers):
    """One request to moto itself: its status, content type and body."""
    connection = http.client.HTTPConnection("127.0.0.1", MOTO_PORT, timeout=120)
    try:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.getheader("Content-Type", "text/xml"), response.read()
    finally:
        connection.close()


def signed_headers(key, region, service, body):
    key_id, secret = key
    stamp = datetime.datetime.now(datetime.timezone.utc).strftime("%Y%m%dT%H%M%SZ")
    headers = {"content-type": "application/x-www-form-urlencoded",
               "host": f"127.0.0.1:{MOTO_PORT}", "x-amz-date": stamp}
    names = ";".join(headers)
    scope = [stamp[:8], region, service, "aws4_request"]
    request = "\n".join(["POST", "/", "", *(f"{k}:{v}" for k, v in headers.items()), "", names,
                         hashlib.sha256(body).hexdigest()])
    text = "\n".join(["AWS4-HMAC-SHA256", stamp, "/".join(scope),
                      hashlib.sha256(request.encode()).hexdigest()])
    signature = f"AWS4{secret}".encode()
    for part in *scope, text:
        signature = hmac.digest(signature, part.encode(), "sha256")
    return {**headers, "Authorization": f"AWS4-HMAC-SHA256 Credential={key_id}/{'/'.join(scope)}, "
                                        f"SignedHeaders={names}, Signature={signature.hex()}"}


def plain(element):
    """An element as a list of its items, a dict of its children, or its text; tags as a dict."""
    name = element.tag.rpartition("}")[2]
    children = [(child.tag.rpartition("}")[2], plain(child)) for child in element]
    if name == "tagSet":
        return {tag["key"]: tag.get("value", "") for _, tag in children}
    if not children:
        return (element.text or "").strip()
    return [value for _, value in children] if children[0][0] == "item" else dict(children)


@dataclasses.dataclass
class Request:
    action: str
    parameters: dict
    key_id: str
    status: int = 0  # once moto has answered

    @property
    def changes(self):
        return not self.action.startswith(("Describe", "Get", "Assume"))


class Forwarder(http.server.BaseHTTPRequestHandler):
    """Passes a request on untouched, its Host included, so that its signature still holds."""
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 300

    def do_POST(self):
        moto = self.server.moto
        length = int(self.headers["Content-Length"])
        body = self.rfile.read(length)
        if len(body) < length:
            return
        parameters = dict(urllib.parse.parse_qsl(body.decode(), keep_blank_values=True))
        request = Request(
            parameters.get("Action") or self.headers.get("X-Amz-Target", "").rpartition(".")[2],
            parameters, self.headers.get("Authorization", "").partition("=")[2].partition("/")[0])
        with moto.turn:  # moto's state is not safe to change from two threads
            moto.requests.append(request)
            self.close_connection = True
            if moto.before(request) is False:
                return
            request.status, kind, reply = exchange("POST", self.path, body, dict(self.headers))
            if moto.after(request) is False:
                return
        self.close_connection = False
        self.send_response(request.status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            pass  # tests kill the client

    def log_message(self, *args):
        pass


class Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 256


class Moto:
    """`before(request)` runs ahead of moto, and `after(request)` between moto and the client.

    Either may return False to hang up instead of going on. Requests take turns, so no other is
    under way while a hook runs, and the methods here wait for one that is.
    """

    def __init__(self):
        need(SERVER.exists(), "moto (scripts/install-packages integration)")
        isolate()
        self.turn = threading.RLock()
        self.home = tempfile.TemporaryDirectory(prefix="gpuprov-moto-")
        self.proxy = Proxy(("127.0.0.1", 0), Forwarder)
        self.proxy.moto = self
        self.url = f"http://127.0.0.1:{self.proxy.server_port}"
        self.direct_url = f"http://127.0.0.1:{MOTO_PORT}"
        self.server = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", SERVER, "-H", "127.0.0.1", "-p", str(MOTO_PORT)],
            cwd=self.home.name, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": "/usr/bin:/bin", "HOME": self.home.name, "PYTHONDONTWRITEBYTECODE": "1",
                 "AWS_EC2_METADATA_DISABLED": "true"})
        threading.Thread(target=self.proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            wait_until(self.listening, "moto to listen", seconds=120)
            self.reset()
        except BaseException:
            self.close()
            raise

    def close(self):
        self.proxy.shutdown()
        self.proxy.server_close()
        self.server.kill()
        self.server.wait(timeout=30)
        self.home.cleanup()

    def listening(self):
        assert self.server.poll() is None, f"{SERVER} exited {self.server.returncode}"
        try:
            return exchange("POST", "/moto-api/reset", b"", {})[0] == 200
        except ConnectionError:
            return False

    def check_signatures(self, on):
        exchange("POST", "/moto-api/reset-auth", b"0" if on else b"inf",
                 {"Content-Type": "text/plain"})

    def reset(self):
        """Leaves an empty, warm account with one user, whose key is new, and no hooks."""
        with self.turn:
            self.before = self.after = lambda request: None
            self.requests = []
            self.check_signatures(False)
            exchange("POST", "/moto-api/reset", b"", {})
            self.key = ("unchecked", "unchecked")
            self.key = self.add_user("tester")
            self.check_signatures(True)
            self.instances()

    @property
    def env(self):
        return {"AWS_ENDPOINT_URL": self.url, "AWS_REGION": REGION,
                "AWS_ACCESS_KEY_ID": self.key[0], "AWS_SECRET_ACCESS_KEY": self.key[1],
                "AWS_EC2_METADATA_DISABLED": "true"}

    def actions(self, changes_only=False):
        """What gpuprov has asked since the last reset, or the last call of this."""
        with self.turn:
            requests, self.requests = self.requests, []
        return [r.action for r in requests if r.changes or not changes_only]

    def call(self, action, parameters=None, service="ec2", region=REGION):
        """Any action, behind gpuprov's back. The reply is as plain() gives it."""
        body = urllib.parse.urlencode(
            {"Action": action, "Version": VERSIONS[service], **(parameters or {})}).encode()
        with self.turn:
            status, _, reply = exchange("POST", "/", body,
                                        signed_headers(self.key, region, service, body))
        assert status == 200, f"{action}: {status} {reply.decode()}"
        return plain(ElementTree.fromstring(reply))

    def add_user(self, name, policy=ALLOW_ALL):
        """Gives the new user's key: its id and its secret."""
        user = {"UserName": name}
        self.call("CreateUser", user, "iam")
        self.call("PutUserPolicy", {**user, "PolicyName": "p", "PolicyDocument": policy}, "iam")
        key = self.call("CreateAccessKey", user, "iam")["CreateAccessKeyResult"]["AccessKey"]
        return key["AccessKeyId"], key["SecretAccessKey"]

    def add_role(self, name, user, policy=ALLOW_ALL):
        """Gives the ARN of a new role that the user may assume."""
        trust = json.dumps({"Version": "2012-10-17", "Statement": [{
            "Effect": "Allow", "Action": "sts:AssumeRole",
            "Principal": {"AWS": f"arn:aws:iam::{ACCOUNT}:user/{user}"}}]})
        role = {"RoleName": name}
        self.call("CreateRole", {**role, "AssumeRolePolicyDocument": trust}, "iam")
        self.call("PutRolePolicy", {**role, "PolicyName": "p", "PolicyDocument": policy}, "iam")
        return f"arn:aws:iam::{ACCOUNT}:role/{name}"

    def listed(self, action, name, region, parameters=None):
        return self.call(action, parameters, region=region).get(name) or []

    def instances(self, region=REGION):
        """Every instance that is not terminated, whoever made it, with its `rank` if it has one."""
        found = [instance for reservation in
                 self.listed("DescribeInstances", "reservationSet", region, {"MaxResults": 1000})
                 for instance in reservation["instancesSet"]
                 if instance["instanceState"]["name"] != "terminated"]
        for instance in found:
            first = instance.setdefault("tagSet", {}).get("gpuprov:rank")
            instance["rank"] = first and int(first) + int(instance["amiLaunchIndex"])
        return found

    def groups(self, region=REGION):
        """Every security group but the VPCs' own."""
        groups = self.listed("DescribeSecurityGroups", "securityGroupInfo", region)
        return [group for group in groups if group["groupName"] != "default"]

    def keys(self, region=REGION):
        return self.listed("DescribeKeyPairs", "keySet", region)

    def volumes(self, region=REGION):
        return self.listed("DescribeVolumes", "volumeSet", region)

    def addresses(self, region=REGION):
        return self.listed("DescribeAddresses", "addressesSet", region)

    def everything(self, region=REGION):
        """The ids of all that an empty account lacks."""
        kinds = [(self.instances, "instanceId"), (self.groups, "groupId"), (self.keys, "keyPairId"),
                 (self.volumes, "volumeId"), (self.addresses, "allocationId")]
        return sorted(item[key] for items, key in kinds for item in items(region))

    def terminate(self, instance_id, region=REGION):
        self.call("TerminateInstances", {"InstanceId.1": instance_id}, region=region)

    def stop(self, instance_id, region=REGION):
        self.call("StopInstances", {"InstanceId.1": instance_id}, region=region)

    def untag(self, resource_id, *keys, region=REGION):
        self.call("DeleteTags", {"ResourceId.1": resource_id,
                                 **{f"Tag.{n}.Key": key for n, key in enumerate(keys, 1)}},
                  region=region)

    def rules(self, group_id, region=REGION):
        """What a group lets in, as (protocol, first port, source); the port is None for all."""
        [group] = [group for group in self.groups(region) if group["groupId"] == group_id]
        return {(rule["ipProtocol"], int(rule["fromPort"]) if "fromPort" in rule else None,
                 source[key])
                for rule in group.get("ipPermissions") or []
                for name, key in [("ipRanges", "cidrIp"), ("ipv6Ranges", "cidrIpv6"),
                                  ("groups", "groupId")]
                for source in rule.get(name) or []}

    def edit_group(self, group_id, allow, protocol, port, cidr, region=REGION):
        """Adds a rule by hand, or removes one."""
        self.call(f"{'Authorize' if allow else 'Revoke'}SecurityGroupIngress",
                  {"GroupId": group_id, "IpPermissions.1.IpProtocol": protocol,
                   "IpPermissions.1.FromPort": port, "IpPermissions.1.ToPort": port,
                   "IpPermissions.1.IpRanges.1.CidrIp": cidr}, region=region)
