"""Pulls from the distribution project's own registry, started on loopback."""
import base64
import gzip
import hashlib
import io
import json
import os
import pathlib
import re
import shutil
import subprocess
import tarfile
import unittest
import urllib.request

from tests.support.program import BUILD, User, need, wait_until

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
LOGIN = base64.b64encode(b"me:secret").decode()
HTPASSWD = "me:$2b$04$rF9nGBTxnPIBRbhpqWUnouHKs99AFN3oCHGTCL4KGbo2dTaOL..Zy\n"
OCI = {"index": "application/vnd.oci.image.index.v1+json",
       "manifest": "application/vnd.oci.image.manifest.v1+json",
       "config": "application/vnd.oci.image.config.v1+json",
       "layer": "application/vnd.oci.image.layer.v1.tar+gzip"}
DOCKER = {"index": "application/vnd.docker.distribution.manifest.list.v2+json",
          "manifest": "application/vnd.docker.distribution.manifest.v2+json",
          "config": "application/vnd.docker.container.image.v1+json",
          "layer": "application/vnd.docker.image.rootfs.diff.tar.gzip"}


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def tar(files):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return out.getvalue()


class Registry(unittest.TestCase):
    def setUp(self):
        need(shutil.which("docker-registry"), "docker-registry")
        self.user = User()
        self.addCleanup(self.user.close)
        here = self.user.directory
        self.user.write(HTPASSWD, "htpasswd")
        self.user.write(json.dumps({
            "version": "0.1", "http": {"addr": "127.0.0.1:0"},
            "storage": {"filesystem": {"rootdirectory": str(here / "storage")}},
            "auth": {"htpasswd": {"realm": "test", "path": str(here / "htpasswd")}}}), "registry.yml")
        with open(here / "log", "w") as log:
            server = subprocess.Popen(["docker-registry", "serve", here / "registry.yml"],
                                      stdout=log, stderr=log, env=self.user.env)
        self.addCleanup(server.wait)
        self.addCleanup(server.kill)
        self.host = wait_until(lambda: re.search(r"listening on ([\d.:]+)", (here / "log").read_text()),
                               "the registry")[1]
        (here / ".docker").mkdir()
        self.user.write(json.dumps({"auths": {self.host: {"auth": LOGIN}}}), ".docker/config.json")

    def send(self, method, url, data=b"", kind="application/octet-stream"):
        request = urllib.request.Request(url, data, method=method,
                                         headers={"Authorization": f"Basic {LOGIN}", "Content-Type": kind})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as reply:
            return reply.headers

    def push_blob(self, kind, data):
        place = self.send("POST", f"http://{self.host}/v2/team/app/blobs/uploads/")["Location"]
        self.send("PUT", f"{place}&digest={digest(data)}", data)
        return {"mediaType": kind, "digest": digest(data), "size": len(data)}

    def push_document(self, kind, members, tag=None):
        data = json.dumps({"schemaVersion": 2, "mediaType": kind, **members}).encode()
        self.send("PUT", f"http://{self.host}/v2/team/app/manifests/{tag or digest(data)}", data, kind)
        return {"mediaType": kind, "digest": digest(data), "size": len(data)}

    def push_image(self, kinds, architecture, *layers):
        platform = {"os": "linux", "architecture": architecture}
        tars = [tar(files) for files in layers]
        config = {**platform, "config": {"Env": ["FROM=image"]},
                  "rootfs": {"type": "layers", "diff_ids": [digest(data) for data in tars]}}
        return {"platform": platform, **self.push_document(kinds["manifest"], {
            "config": self.push_blob(kinds["config"], json.dumps(config).encode()),
            "layers": [self.push_blob(kinds["layer"], gzip.compress(data)) for data in tars]})}

    def pull(self, tag):
        return subprocess.run([BUILD / "tests/integration/image_driver", self.user.state,
                               f"{self.host}/team/app:{tag}", self.user.directory / tag],
                              env=self.user.env, capture_output=True, text=True, timeout=60)

    def test_both_families_of_manifest_are_pulled(self):
        large = os.urandom(9 << 20)
        for tag, kinds in ("oci", OCI), ("docker", DOCKER):
            index = self.push_document(kinds["index"], {"manifests": [
                self.push_image(kinds, "s390x", {"other": b""}),
                self.push_image(kinds, ARCHITECTURE, {"d/old": b"1"}, {"d/.wh.old": b"", "d/é": large})]},
                tag)
            done = self.pull(tag)
            self.assertEqual(done.stderr, "")
            found, tree, *env = done.stdout.splitlines()
            self.assertEqual(found, index["digest"])
            self.assertIn("FROM=image", env)
            self.assertEqual({path.name: digest(path.read_bytes())
                              for path in pathlib.Path(tree, "d").iterdir()}, {"é": digest(large)})

    def test_refusals_name_their_cause(self):
        self.assertIn("the registry has no tag absent in team/app", self.pull("absent").stderr)
        shutil.rmtree(self.user.directory / ".docker")
        self.assertIn(f"docker login {self.host}", self.pull("absent").stderr)
        self.assertFalse((self.user.directory / "absent").exists())
