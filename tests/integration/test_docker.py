"""The docker provider on a real engine."""
import json
import signal
import socket
import unittest

from tests.support import docker
from tests.support.lifecycle import UserTest
from tests.support.program import wait_until
from tests.support.sandboxes import make_image

engine = None


def setUpModule():
    global engine
    engine = docker.Engine()
    unittest.addModuleCleanup(engine.close)


class Containers(UserTest):
    def setUp(self):
        self.addCleanup(engine.clear)
        super().setUp()
        self.user.env["DOCKER_HOST"] = engine.host

    def declare(self, top=(), **fields):
        cluster = {"provider": "docker", "image": docker.IMAGE, **fields}
        self.user.write(json.dumps({"project": "demo", "clusters": {"dev": cluster}, **dict(top)}))

    def apply(self, *args, status=0, **fields):
        self.declare(**fields)
        return self.user.run("apply", *args, status=status)

    def on(self, node, command):
        return self.user.run("exec", node, "--", command).stdout

    def destroy(self, kept=()):
        self.user.run("destroy", "--yes")
        self.assertEqual(engine.leftovers(), list(kept))

    def published(self):
        container, = engine.containers()
        return {port["PrivatePort"]: port for port in container["Ports"]}

    def test_lifecycle(self):
        self.apply(nodes=2, user_data="echo \"it's $FROM_IMAGE\" >>/booted", setup="echo done >setup")
        made = sorted(container["Id"] for container in engine.containers())
        self.assertEqual((sorted(self.ids()), len(engine.networks())), (made, 1))
        self.assertEqual(self.user.run("ssh", "dev/1", "--", "echo $FROM_IMAGE").stdout, "kept\n")
        self.assertEqual(self.on("dev/1", "cat /booted setup"), "it's kept\ndone\n")
        self.assertEqual(self.on("dev/1", "ssh $GPUPROV_MASTER_ADDR hostname"), self.on("dev/0", "hostname"))
        self.assertIn("docker-init", self.on("dev/0", "cat /proc/1/cmdline"))
        self.assert_settled()
        self.user.run("apply")
        self.assertEqual(sorted(container["Id"] for container in engine.containers()), made)
        self.destroy()

    def test_a_run_that_is_killed_after_the_create_makes_no_second_container(self):
        self.declare()
        with self.user.start("apply") as process:
            made, = wait_until(engine.containers, "the create", pause=0.002)
            process.kill()
            process.communicate(timeout=30)
        self.assertEqual(process.returncode, -signal.SIGKILL)
        self.user.run("apply")
        self.assertEqual([container["Id"] for container in engine.containers()], [made["Id"]])
        self.assertEqual(self.ids(), [made["Id"]])
        self.assert_settled()
        self.destroy()

    def test_a_node_keeps_its_files_and_its_agent_over_a_stop_and_a_restart(self):
        fields = {"user_data": "echo once >>/booted"}
        self.apply(**fields)
        self.on("dev", "echo kept >file")
        node, = self.ids()
        self.apply(state="stopped", **fields)
        self.assertEqual([container["State"] for container in engine.containers()], ["exited"])
        self.apply(**fields)
        self.assertEqual((self.ids(), self.on("dev", "cat file /booted")), ([node], "kept\nonce\n"))

        port = self.published()[22]["PublicPort"]
        engine.call("POST", f"/containers/{node}/stop")
        with socket.socket() as squatter:
            squatter.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            squatter.bind(("127.0.0.1", port))
            squatter.listen()
            engine.call("POST", f"/containers/{node}/start")
        self.assertNotEqual(self.published()[22]["PublicPort"], port)
        wait_until(lambda: self.states() == {"cluster/dev/0": "ready"}, "the agent, with no apply", pause=0.2)
        self.apply(**fields)
        self.assertEqual(self.on("dev", "cat file"), "kept\n")
        self.assert_settled()
        self.destroy()

    def test_a_link_syncs_between_two_clusters_over_tcp(self):
        self.user.env["DOCKER_HOST"] = docker.TCP_HOST
        node = {"provider": "docker", "image": docker.IMAGE}
        self.declare(top={
            "clusters": {"a": {**node, "setup": "mkdir out && seq 100000 >out/weights"}, "b": node},
            "links": {"weights": {"from": "a", "to": "b", "sync": [{"source": "out", "dest": "in"}]}}})
        self.user.run("apply")
        link = self.link("weights")
        self.assertEqual((link["state"], link["transport"]), ("ready", "tcp"))
        self.assertFalse(link.get("relayed"))
        self.assertEqual(self.on("b", "sha256sum <in/weights"), self.on("a", "sha256sum <out/weights"))
        self.assertEqual(len(engine.networks()), 1)
        self.assert_settled()
        self.destroy()

    def test_ports_are_on_loopback_unless_the_spec_opens_them(self):
        self.apply(ports=[8080, {"port": 9090, "from": "0.0.0.0/0"}], ssh={"address": "private"})
        self.assertEqual({port: facts["IP"] for port, facts in self.published().items()},
                         {22: "127.0.0.1", 8080: "127.0.0.1", 9090: "0.0.0.0"})
        self.assert_settled()

    def test_a_named_volume_is_mounted_and_kept(self):
        self.assertIn("no volume data", self.apply(volumes={"data": "/data"}, status=2).stderr)
        self.assertEqual(engine.leftovers(), [])
        engine.call("POST", "/volumes/create", {"Name": "data"})
        self.apply(volumes={"data": "/data"}, setup="echo kept >/data/file")
        self.destroy(kept=["data"])
        self.assertEqual((engine.directory / "data/volumes/data/_data/file").read_text(), "kept\n")

    def test_what_is_left_of_a_container_that_was_removed_by_hand_is_swept(self):
        self.apply(wait_for="running")
        engine.call("DELETE", f"/containers/{self.ids()[0]}", force=1)
        self.assertEqual(len(engine.volumes()), 1)
        self.destroy()

    def test_a_container_of_an_image_that_was_committed_from_a_node_is_left_alone(self):
        self.apply(wait_for="running")
        engine.call("POST", "/commit", container=self.ids()[0], repo="committed", pause=0)
        engine.call("POST", "/containers/create", {"Image": "committed"}, name="mine")
        self.assertEqual(self.user.actions(), [])
        self.destroy(kept=["/mine"])

    def test_sshd_is_installed_where_the_image_lacks_it(self):
        scripts = {"usr/bin/apt-get": '#!/bin/sh\ncase "$*" in install*openssh-server*)\n'
                                      f"    sleep 1; mv /package {docker.SSHD};; esac\n"}
        files = docker.ssh_files() - {docker.SSHD}
        engine.add_image("installs", docker.root_archive(
            files, {**scripts, "usr/sbin/.keep": ""}, renamed={docker.SSHD: "package"}))
        self.apply(image="installs")
        self.assert_settled()

    def test_a_node_that_cannot_be_had_says_why_and_leaves_nothing(self):
        engine.add_image("shell-less", docker.root_archive(lacks=["sh"]))
        registry = self.enterContext(socket.socket())  # It is ours, and never listens.
        registry.bind(("127.0.0.1", 0))
        absent = f"127.0.0.1:{registry.getsockname()[1]}/absent"
        for fields, reason in [
            ({"image": docker.BARE_IMAGE}, "the image has no sshd, and it could not be installed: it has no"),
            ({"image": "shell-less"}, "exec /bin/sh failed"),
            ({"image": absent}, f"cannot pull {absent}"),
            ({"gpus": "H100"}, "NVIDIA Container Toolkit"),
        ]:
            with self.subTest(fields):
                self.assertIn(reason, self.apply(status=2, **fields).stderr)
                self.assertEqual(engine.leftovers(), [])

    def declare_sandbox(self, confinement, **fields):
        image = self.user.directory / "image"
        if not image.exists():
            make_image(image)
        self.declare(top={"providers": {"docker": {"confinement": confinement}},
                          "templates": {"box": {"cluster": "dev", "image": str(image)}},
                          "sandboxes": {"one": {"template": "box", **fields}}})

    def in_sandbox(self, command):
        return self.user.run("sandbox", "exec", "one/0", "--", "sh", "-c", command).stdout

    def test_a_sandbox_is_refused_until_its_node_is_made_with_the_setting_that_is_named(self):
        self.declare_sandbox("default")
        self.assertIn("`confinement: relaxed`", self.user.run("apply", status=2).stderr)
        self.declare_sandbox("relaxed")
        self.user.run("apply", "--yes", "--replace", "cluster/dev")
        self.assertEqual(self.in_sandbox("echo kept >/file; ls /var/lib/gpuprov || echo apart"), "apart\n")
        self.assertEqual(self.user.run("sandbox", "run", "box", "--", "echo", "hello").stdout, "hello\n")

        engine.call("POST", f"/containers/{self.ids()[0]}/restart")
        self.user.run("apply")
        self.assertEqual(self.in_sandbox("cat /file"), "kept\n")

        self.declare_sandbox("relaxed", memory="64MiB")
        self.assertIn("`confinement: none`", self.user.run("apply", "--yes", status=2).stderr)
        self.destroy()
