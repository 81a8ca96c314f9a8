"""What the end-to-end tests of clusters share."""
import pathlib
import unittest

from tests.support.program import User


def processes_in(directory):
    """The processes whose command line or working directory is under the directory."""
    found = []
    for process in pathlib.Path("/proc").glob("[0-9]*"):
        try:
            if str(directory) in f"{(process / 'cmdline').read_bytes()}{(process / 'cwd').readlink()}":
                found.append(int(process.name))
        except OSError:
            continue
    return found


def tree(directory):
    """The content of each file under the directory, by its path from there."""
    return {str(path.relative_to(directory)): path.read_bytes()
            for path in sorted(directory.rglob("*")) if path.is_file()}


def put(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


class UserTest(unittest.TestCase):
    """Each test has a new user, whose projects are destroyed afterwards."""

    def setUp(self):
        self.user = User()
        self.addCleanup(self.user.close)
        self.addCleanup(self.user.run, "destroy", "--yes", status=None)

    def states(self):
        return {address: node["state"] for address, node in self.user.nodes().items()}

    def ids(self):
        return [node["instance_id"] for node in self.user.nodes().values()]

    def link(self, name):
        return self.user.json("status", f"link/{name}")["resources"][0]

    def assert_settled(self):
        self.assertEqual(self.user.actions(), [])
        self.assertEqual(set(self.states().values()), {"ready"})
