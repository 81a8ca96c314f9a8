"""A QEMU guest on Debian's kernel, with no network unless it is given one.

It has three serial ports: the kernel's console, which joins the test's output; a shell; and the
standard streams of one program under test.
"""
import pathlib
import re
import shlex
import shutil
import socket
import subprocess

from tests.support.program import RIGS, need

KERNEL = RIGS / "kernel"
ANSWER_SECONDS_MAX = 180


def need_qemu():
    need(KERNEL.is_dir() and all(map(shutil.which, ["qemu-system-x86_64", "busybox", "cpio"])),
         "QEMU and a kernel for it: run scripts/install-packages integration")


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=120,
                          **options).stdout


class Image:
    """The guests' root file system, which is an initramfs."""

    def __init__(self, root):
        self.root = root

    def add(self, source, path):
        target = self.root / str(path).lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)

    def add_linked(self, source, path):
        """Adds a program or a library, with the shared libraries that it needs."""
        self.add(source, path)
        listing = subprocess.run(["ldd", source], capture_output=True, text=True, timeout=60)
        for library in re.findall(r"(/\S+) \(0x", listing.stdout):
            self.add(library, library)

    def add_system(self, script, modules):
        """Busybox, the kernel's modules, and a script beside this file that readies the guest."""
        self.add(pathlib.Path(__file__).with_name("guest_init.sh"), "init")
        self.add(pathlib.Path(__file__).with_name(script), "ready")
        self.add(shutil.which("busybox"), "bin/busybox")
        self.add_linked(shutil.which("setpriv"), "opt/setpriv")
        version = next((KERNEL / "lib/modules").iterdir()).name
        plan = output_of("modprobe", "-d", KERNEL, "-S", version, "--show-depends", "-a", *modules,
                         text=True)
        for order, module in enumerate(dict.fromkeys(re.findall(r"^insmod (\S+)", plan, re.M))):
            self.add(module, f"modules/{order:02}.ko")

    def pack(self, path):
        files = sorted(self.root.rglob("*"))
        for each in files:
            each.chmod(0o755)  # for the guests' ordinary user, whatever the umask is here
        names = "\n".join(str(each.relative_to(self.root)) for each in files)
        output_of("cpio", "--quiet", "-o", "-H", "newc", "-O", path, input=names, text=True,
                  cwd=self.root)


class Serial:
    """Lines to and from a serial port of a guest."""

    def __init__(self, path):
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.settimeout(ANSWER_SECONDS_MAX)
        self.listener.bind(str(path))
        self.listener.listen()
        self.stream = None

    def accept(self):
        with self.listener, self.listener.accept()[0] as connection:
            connection.settimeout(ANSWER_SECONDS_MAX)
            self.stream = connection.makefile("rw", errors="replace")

    def send(self, line):
        print(line, file=self.stream, flush=True)

    def until(self, word):
        """The lines before the one that starts with the word, and the rest of that one."""
        lines = []
        try:
            for line in self.stream:
                if line.startswith(word):
                    return "".join(lines), line[len(word):].strip()
                lines.append(line)
        except TimeoutError:
            pass
        raise AssertionError(f"the guest did not answer; it said:\n{''.join(lines)}")

    def close(self):
        (self.stream or self.listener).close()


class Guest:
    """Boots the directory's `initramfs`. `options` are more of QEMU's."""

    def __init__(self, number, directory, options=(), memory_mib=512):
        self.number = number
        self.shell = Serial(directory / f"shell{number}")
        self.program = Serial(directory / f"program{number}")
        command = [
            "qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-m", str(memory_mib), "-nodefaults",
            "-display", "none", "-no-reboot", "-kernel", next(KERNEL.glob("boot/vmlinuz-*")),
            "-initrd", "initramfs", "-append",
            f"console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests NUMBER={number}",
            "-serial", "stdio", "-serial", f"unix:shell{number}",
            "-serial", f"unix:program{number}", *options]
        # setpriv ends the guest with the test, however the test ends.
        self.qemu = subprocess.Popen(["setpriv", "--pdeathsig", "KILL", *command], cwd=directory,
                                     stdin=subprocess.DEVNULL)

    def run(self, command):
        """The output of a shell command, which must succeed."""
        self.shell.send(f"sh -ec {shlex.quote(command)} </dev/null; echo \"\nEXIT $?\"")
        output, status = self.shell.until("EXIT")
        if status != "0":
            raise AssertionError(f"guest {self.number}: {command}: {output}")
        return output.strip()

    def start(self, command):
        """Starts a program whose standard streams are self.program."""
        self.run(f"sh -ec {shlex.quote(command)} <>/dev/ttyS2 >&0 2>&0 &")

    def close(self):
        self.qemu.kill()
        self.qemu.wait()
        self.shell.close()
        self.program.close()
