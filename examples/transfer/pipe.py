#!/usr/bin/python3
"""Sends standard input to a peer's standard output, over a link: pipe.py LINK PEER send|receive

It works as pipe.c does, and either end may be that. libgpuprov-transfer.so must be where the
dynamic loader looks, such as in LD_LIBRARY_PATH.
"""
import ctypes
import struct
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any

BUFFER_BYTES = 4 << 20
WAIT_MS = 60_000
WRITE, READ = 0, 1
REMOTE_READ, REMOTE_WRITE = 1, 2
NOTIFICATION, CONNECTED = 0, 1
NUMBER = struct.Struct("=Q")


class Request(ctypes.Structure):
    _fields_ = [("op", c_uint32), ("priority", c_uint32), ("local", c_void_p),
                ("local_offset", c_uint64), ("remote", c_void_p), ("remote_offset", c_uint64),
                ("length", c_uint64), ("transport", c_char_p)]


class Event(ctypes.Structure):
    _fields_ = [("peer", c_void_p), ("incarnation", c_uint64), ("data", c_void_p),
                ("size", c_size_t), ("kind", c_uint32)]


class TransferError(Exception):
    pass


gpt = ctypes.CDLL("libgpuprov-transfer.so")
gpt.gpt_last_error.restype = c_char_p


def raise_on_failure(result: Any, function: Any, arguments: tuple[Any, ...]) -> Any:
    if result < 0 if function.restype is c_int else not result:
        raise TransferError(gpt.gpt_last_error().decode(errors="replace"))
    return result


def declare(name: str, result: Any, *arguments: Any) -> Any:
    function = gpt["gpt_" + name]
    function.restype, function.argtypes = result, arguments
    if result:
        function.errcheck = raise_on_failure
    return function


open_link = declare("open_link", c_void_p, c_char_p)
close = declare("close", None, c_void_p)
peer_find = declare("peer_find", c_void_p, c_void_p, c_char_p)
peer_wait = declare("peer_wait", c_int, c_void_p, c_int)
register = declare("register", c_void_p, c_void_p, c_char_p, c_void_p, c_uint64, c_uint)
segment_open = declare("segment_open", c_void_p, c_void_p, c_char_p, c_int)
batch_new = declare("batch_new", c_void_p, c_void_p, c_size_t)
submit = declare("submit", c_int, c_void_p, POINTER(Request), c_size_t)
wait = declare("wait", c_int, c_void_p, c_int)
batch_free = declare("batch_free", None, c_void_p)
notify = declare("notify", c_int, c_void_p, c_char_p, c_size_t, c_int)
receive = declare("receive", POINTER(Event), c_void_p, c_void_p, c_int)
event_free = declare("event_free", None, POINTER(Event))


class Link:
    def __init__(self, name: str, peer: str) -> None:
        self.engine = open_link(name.encode())
        self.peer = peer_find(self.engine, peer.encode())
        self.views: list[Any] = []
        peer_wait(self.peer, WAIT_MS)

    def register(self, buffer: Any, name: bytes | None = None, flags: int = 0) -> int:
        """Any writable, contiguous buffer: a bytearray, an array, an mmap, a NumPy array."""
        view = (ctypes.c_char * memoryview(buffer).nbytes).from_buffer(buffer)
        self.views.append(view)  # Which keeps the buffer from being freed or resized.
        return register(self.engine, name, view, len(view), flags)

    def run(self, *requests: Request) -> None:
        batch = batch_new(self.engine, len(requests))
        try:
            submit(batch, (Request * len(requests))(*requests), len(requests))
            wait(batch, WAIT_MS)
        finally:
            batch_free(batch)

    def tell(self, number: int) -> None:
        notify(self.peer, NUMBER.pack(number), NUMBER.size, WAIT_MS)

    def hear(self) -> int:
        while True:
            event = receive(self.engine, self.peer, WAIT_MS)
            kind, data = event[0].kind, ctypes.string_at(event[0].data, event[0].size)
            event_free(event)
            if kind == NOTIFICATION:
                return NUMBER.unpack(data)[0]
            if kind != CONNECTED:
                raise TransferError(f"lost the peer: {data.decode(errors='replace')}")


def receive_output(link: Link) -> None:
    inbox = bytearray(BUFFER_BYTES)
    link.register(inbox, b"inbox", REMOTE_WRITE)
    link.tell(len(inbox))
    while length := link.hear():
        sys.stdout.buffer.write(memoryview(inbox)[:length])
        link.tell(len(inbox))


def send_input(link: Link) -> None:
    buffer = bytearray(link.hear())
    region = link.register(buffer)
    inbox = segment_open(link.peer, b"inbox", WAIT_MS)
    while length := sys.stdin.buffer.readinto(buffer):
        link.run(Request(op=WRITE, local=region, remote=inbox, length=length))
        link.tell(length)
        link.hear()
    link.tell(0)


def main() -> None:
    roles = {"send": send_input, "receive": receive_output}
    if len(sys.argv) != 4 or sys.argv[3] not in roles:
        sys.exit("usage: pipe.py LINK PEER send|receive")
    try:
        link = Link(sys.argv[1], sys.argv[2])
        roles[sys.argv[3]](link)
    except TransferError as error:
        sys.exit(f"pipe.py: {error}")
    close(link.engine)


if __name__ == "__main__":
    main()
