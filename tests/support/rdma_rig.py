"""Two QEMU guests with software RDMA (rxe) between them. The rig shows behaviour, never speed.

    guest 1  eth0, rxe0  192.0.2.1/30 --- 192.0.2.2/30   eth0, rxe0  guest 2
             eth1, rxe1  192.0.2.5/30 --- 192.0.2.6/30   eth1, rxe1
             eth2        192.0.2.9/30 --- 192.0.2.10/30  eth2

Each cable is a Unix socket, so the guests reach nothing but each other.
"""
import pathlib
import shutil
import tempfile

from tests.support.guest import Guest, Image, need_qemu
from tests.support.program import wait_until

MODULES = ["virtio_pci", "virtio_net", "crc32_generic", "rdma_rxe", "sch_netem", "sch_tbf"]
CABLES = 3
TCP_CABLE = 2


def address(number, cable):
    return f"192.0.2.{4 * cable + number}"


def add_rdma(image):
    image.add_system("rdma_guest.sh", MODULES)
    for name in "ip", "tc", "rdma":
        image.add_linked(shutil.which(name), f"opt/{name}")
    # libibverbs finds a provider by its .driver file, so ldd does not know of it.
    image.add("/etc/libibverbs.d/rxe.driver", "etc/libibverbs.d/rxe.driver")
    for provider in pathlib.Path("/usr/lib").glob("*/libibverbs/librxe-*.so"):
        image.add_linked(provider, provider)


def cable_options(number):
    for cable in range(CABLES):
        yield from [
            "-netdev", f"stream,id=c{cable},addr.type=unix,addr.path=cable{cable},"
                       f"server={'on' if number == 1 else 'off'}",
            "-device", f"virtio-net-pci,netdev=c{cable},romfile=,"
                       f"mac=52:54:00:00:{number:02}:{cable:02}"]


class Rig:
    """Boots both guests. `files` maps a path in the guests to a program or a library here."""

    def __init__(self, files):
        need_qemu()
        self.directory = pathlib.Path(tempfile.mkdtemp(prefix="gpuprov-rdma-"))
        self.guests = []
        try:
            self.boot(files)
        except BaseException:
            self.close()
            raise

    def boot(self, files):
        image = Image(self.directory / "root")
        add_rdma(image)
        for path, source in files.items():
            image.add_linked(source, path)
        image.pack(self.directory / "initramfs")
        for number in 1, 2:
            self.guests.append(guest := Guest(number, self.directory, cable_options(number)))
            guest.shell.accept()
            guest.program.accept()
            wait_until(lambda: len(list(self.directory.glob("cable*"))) == CABLES, "the cables")
        for guest in self.guests:
            guest.shell.until("READY")

    def close(self):
        for guest in self.guests:
            guest.close()
        shutil.rmtree(self.directory)
