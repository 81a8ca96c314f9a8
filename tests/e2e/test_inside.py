"""The programs that run inside a sandbox, on files of the test's own."""
import io
import json
import os
import pathlib
import shutil
import subprocess
import tarfile
import tempfile
import time
import unittest

from tests.support.program import BUILD, need, wait_until

INSIDE = [str(BUILD / "gpuprov-agent"), "inside"]
FAILED, NOT_FOUND, FULL = 1, 2, 3
NAMESPACES = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]


def archive(*entries):
    """Each is a name and its bytes, or a name, a type and perhaps a link's target."""
    with io.BytesIO() as stream:
        with tarfile.open(fileobj=stream, mode="w") as tar:
            for name, what, *target in entries:
                info = tarfile.TarInfo(name)
                info.mode = 0o6777
                if len(what) == 1:
                    info.type, info.linkname = what, "".join(target)
                else:
                    info.size = len(what)
                tar.addfile(info, io.BytesIO(what))
        return stream.getvalue()


class Scratch(unittest.TestCase):
    def setUp(self):
        self.here = pathlib.Path(tempfile.mkdtemp(prefix="gpuprov-test-"))
        self.addCleanup(shutil.rmtree, self.here)

    def inside(self, *words, input=b"", status=0, before=()):
        done = subprocess.run([*before, *INSIDE, *words], cwd=self.here, input=input, umask=0o22,
                              capture_output=True, timeout=60)
        self.assertEqual(done.returncode, status, done.stderr)
        self.assertEqual(done.stderr.count(b"\n"), int(status != 0))
        return done.stderr.decode() if status else done.stdout

    def names(self):
        return sorted(str(path.relative_to(self.here)) for path in self.here.rglob("*"))

    def need_namespaces(self):
        need(subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode == 0,
             "user namespaces")


class Files(Scratch):
    def copy(self, source, dest, **options):
        return self.inside("unpack", dest, input=self.inside("pack", source), **options)

    def test_a_tree_arrives_with_its_names_modes_times_and_links(self):
        odd = os.fsdecode(b"\xff\n" + "é".encode() * 100)
        (self.here / "a/empty").mkdir(parents=True)
        (self.here / "a" / odd).write_bytes(data := os.urandom(200_001))
        (self.here / "a" / odd).chmod(0o750)
        os.utime(self.here / "a" / odd, (5, 1234567))
        (self.here / "a/link").symlink_to("/nowhere")
        os.mkfifo(self.here / "a/pipe")
        self.copy("a", "b")
        self.assertEqual(sorted(os.listdir(self.here / "b")), ["empty", "link", odd])
        self.assertEqual((self.here / "b" / odd).read_bytes(), data)
        status = (self.here / "b" / odd).stat()
        self.assertEqual((status.st_mode & 0o7777, status.st_mtime), (0o750, 1234567))
        self.assertEqual(os.readlink(self.here / "b/link"), "/nowhere")

    def test_things_are_placed_as_cp_places_them(self):
        self.inside("write", "a/f", input=b"text")
        self.copy("a/", "b/")
        self.copy("a", "b")
        self.copy("a/.", "c")
        self.copy("a/f", "c/g")
        self.copy("c/.", "a")
        self.assertIn("no such directory", self.copy("a/f", "d/", status=NOT_FOUND))
        self.copy("a/f", "d/e", status=NOT_FOUND)
        self.assertIn("not a directory", self.copy("a", "c/g", status=FAILED))
        self.assertEqual(self.names(), "a a/f a/g b b/a b/a/f b/f c c/f c/g".split())

    def test_an_archive_cannot_write_outside_or_through_a_link(self):
        self.inside("write", "out/kept", input=b"kept")
        out = str(self.here / "out")
        for complaint, entries in [
            ("outside", [("../out/new", b"text")]),
            ("outside", [(f"{out}/new", b"text")]),
            ("outside", [("h", tarfile.LNKTYPE, "../out/kept")]),
            ("is a link", [("l", tarfile.SYMTYPE, out), ("l/new", b"text")]),
            ("is a link", [("l", tarfile.SYMTYPE, out), ("l", tarfile.DIRTYPE)]),
            ("is a link", [("l", tarfile.SYMTYPE, out), ("h", tarfile.LNKTYPE, "l/kept")]),
            ("not a file", [("p", tarfile.FIFOTYPE)]),
        ]:
            with self.subTest(entries), tempfile.TemporaryDirectory(dir=self.here) as dest:
                self.assertIn(complaint,
                              self.inside("unpack", dest, input=archive(*entries), status=FAILED))
        self.inside("unpack", "l", input=archive(("l", tarfile.SYMTYPE, f"{out}/kept"), ("l", b"text")))
        self.assertEqual(self.names(), ["l", "out", "out/kept"])
        self.assertEqual((self.here / "l").lstat().st_mode, 0o100755)
        self.assertEqual((self.here / "out/kept").read_text(), "kept")

    def test_one_name_takes_one_thing(self):
        two = archive(("a", b"text"), ("b", b"text"))
        self.assertIn("only a may", self.inside("unpack", "new", input=two, status=FAILED))
        self.assertEqual(self.names(), ["new"])

    def test_a_cut_archive_leaves_the_old_file(self):
        self.inside("write", "f", input=b"old")
        for cut in 0, 100, 2000:
            self.assertIn("not a whole tar", self.inside(
                "unpack", ".", input=archive(("f", bytes(5000)))[:cut], status=FAILED))
        self.assertEqual((self.names(), self.inside("read", "f")), (["f"], b"old"))

    def test_write_follows_a_link_and_keeps_the_mode(self):
        self.inside("write", "f", "750", input=b"one")
        (self.here / "link").symlink_to("f")
        self.inside("write", "link", input=b"two")
        self.assertIn("octal", self.inside("write", "f", "9", status=FAILED))
        self.assertEqual((self.inside("read", "f"), (self.here / "f").stat().st_mode), (b"two", 0o100750))

    def test_what_is_missing_or_no_file_is_refused(self):
        os.mkfifo(self.here / "pipe")
        for program in "read", "pack":
            self.assertIn("gone: No such file", self.inside(program, "gone", status=NOT_FOUND))
        for program in "read", "pack", "write":
            self.assertIn("pipe: not a", self.inside(program, "pipe", status=FAILED))
        self.assertIn("is there already",
                      self.inside("unpack", "pipe", input=archive(("f", b"text")), status=FAILED))
        for words in [], ["read"], ["keep", "sometimes", "true"], ["pause"]:
            self.inside(*words, status=FAILED)

    def test_a_full_disk_has_its_own_status_and_leaves_nothing(self):
        self.need_namespaces()
        small = [*NAMESPACES, "sh", "-c",
                 'mount -t tmpfs -o size=64k x . && cd "$PWD" && "$@"; s=$?; ls -A >&2; exit $s', "-"]
        self.inside("write", "f", input=bytes(100_000), before=small, status=FULL)
        self.inside("unpack", ".", input=archive(("f", bytes(100_000))), before=small, status=FULL)


class Processes(Scratch):
    def setUp(self):
        super().setUp()
        self.need_namespaces()

    def keep(self, restart, *words):
        """Starts `keep` beside `pause`, which is process 1 of a namespace."""
        script = (f'setpriv --no-new-privs "$0" inside keep {restart} "$@" 1<>log 2<>status & '
                  'exec "$0" inside pause >/dev/null')
        box = subprocess.Popen([*NAMESPACES, "env", "--block-signal=TERM", "bash", "-c", script, INSIDE[0],
                                *words], cwd=self.here, stdin=subprocess.DEVNULL)
        self.addCleanup(box.wait)
        self.addCleanup(box.kill)
        return box

    def outcome(self, box):
        box.wait(60)
        return json.loads((self.here / "status").read_text()), (self.here / "log").read_text()

    def test_processes_lists_the_others(self):
        listing = self.inside("processes", before=[*NAMESPACES, "sh", "-c", '"$@"; exit', "a) b"])
        (process,) = json.loads(listing)
        self.assertEqual((process["pid"], process["parent"]), (1, 0))
        self.assertIn("exit a) b", process["command"])

    def test_the_box_ends_with_its_command(self):
        self.assertEqual(self.outcome(self.keep("never", "sh", "-c", "echo a; echo b >&2; exit 7")),
                         ({"status": 7, "restarts": 0}, "a\nb\n"))

    def test_a_missing_command_is_named_in_the_log(self):
        self.assertEqual(self.outcome(self.keep("never", "absent")),
                         ({"status": 127, "restarts": 0}, "absent: No such file or directory\n"))

    def test_failures_are_restarted_ever_later(self):
        began = time.monotonic()
        box = self.keep("on-failure", "sh", "-c", "echo x | tee -a runs; [ $(wc -l <runs) = 4 ]")
        self.assertEqual(self.outcome(box), ({"status": 0, "restarts": 3}, "x\n" * 4))
        self.assertGreater(time.monotonic() - began, 0.1 + 0.2 + 0.4)

    def test_sigterm_is_passed_on_and_ends_the_restarts(self):
        box = self.keep("always", "sh", "-c", "trap 'echo bye; exit 3' TERM; kill $PPID; while :; do :; done")
        self.assertEqual(self.outcome(box), ({"status": 3, "restarts": 0}, "bye\n"))

    def test_a_stop_from_outside_waits_for_the_command(self):
        box = self.keep("always", "sh", "-c",
                        "trap 'trap \"\" TERM; sleep 0.3; echo bye; exit' TERM; >up; while :; do :; done")
        wait_until((self.here / "up").exists, "the command")
        os.kill(int(pathlib.Path(f"/proc/{box.pid}/task/{box.pid}/children").read_text()), 15)
        self.assertIn("bye\n", self.outcome(box)[1])

    def test_the_log_keeps_its_end(self):
        _, log = self.outcome(self.keep("never", "seq", "3000000"))
        self.assertTrue(4 << 20 <= len(log) <= 8 << 20)
        lines = log.split()[1:]
        self.assertTrue(lines == [str(n) for n in range(3000001 - len(lines), 3000001)])
