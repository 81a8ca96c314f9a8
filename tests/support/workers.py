"""Finding the processes of agents and of links' workers."""
import contextlib
import os
import pathlib


def agent_processes(command, *directories):
    """Those that run `gpuprov-agent COMMAND DIR` with DIR under one of these: pid to DIR."""
    found = {}
    for process in pathlib.Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
            if words[1:2] == [command] and words[2].startswith(tuple(map(str, directories))):
                found[int(process.name)] = pathlib.Path(words[2])
    return found


def workers_in(*directories):
    return agent_processes("link", *directories)


def node_processes(work):
    """The supervisor, the agent and the workers of the node with this work directory."""
    return [*agent_processes("supervise", work.parent), *workers_in(work)]
