"""Facts about local processes, read from /proc. Any process can vanish between two reads."""

import functools
import os
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from .samples import CudaUse

_EXITING = 0x4  # PF_EXITING
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_STARTING_SECONDS = 2.0
_GPU_LIBRARY = re.compile(rb"/lib(cuda\.so|nvidia-e?glcore)")  # not NVML's library, which makes no context
_DEVICE_FILE = re.compile(rb"/dev/(nvidia(\d|-uvm)|dxg)")


class Process(NamedTuple):
    pid: int
    name: str
    state: str
    parent: int
    session: int
    forked: bool  # it has not called exec since its fork, so it shares pages with its parent
    threads: int
    started: int  # with the pid, this names one process for as long as the machine is up
    faults: int  # how many pages it has touched
    reaped_faults: int  # the same for the children that it has waited for, so it grows whenever one ends
    exiting: bool  # it is dead, or on its way out and runs no more code

    @property
    def alive(self) -> bool:
        """A zombie whose other threads still run holds everything that it had."""
        return self.state not in "ZX" or self.threads > 1


def read_file(pid: int | str, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.readall()


def find(pid: int) -> Process | None:
    try:
        head, _, tail = read_file(pid, "stat").rpartition(b") ")
    except OSError:
        return None
    if len(fields := tail.split()) < 20:
        return None
    name = head.partition(b" (")[2].decode(errors="replace")
    parent, session, flags, threads, started, faults, reaped = (int(fields[at]) for at in (1, 3, 6, 17, 19, 7, 8))
    state, forked = fields[0].decode(), bool(flags & _FORKED_WITHOUT_EXEC)
    exiting = state in "ZX" or bool(flags & _EXITING)
    return Process(pid, name, state, parent, session, forked, threads, started, faults, reaped, exiting)


def still_alive(process: Process) -> bool:
    now = find(process.pid)
    return now is not None and now.started == process.started and now.alive


def everyone() -> Iterator[Process]:
    return filter(None, (find(int(name)) for name in os.listdir("/proc") if name.isdigit()))


def descendants(root: int) -> list[Process]:
    """Every process below `root`, parents first. One that is born meanwhile can be missed."""
    family: dict[int, list[Process]] = {}
    if not _kernel_lists_children():
        for process in everyone():
            family.setdefault(process.parent, []).append(process)
    found: list[Process] = []
    parents = [root]
    for parent in parents:
        children = _children(parent) if _kernel_lists_children() else family.pop(parent, [])
        found += children
        parents += [child.pid for child in children]
    return found


@functools.cache
def _kernel_lists_children() -> bool:
    return os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def _children(parent: int) -> list[Process]:
    pids: set[bytes] = set()
    try:
        threads = os.listdir(f"/proc/{parent}/task")
    except OSError:
        return []
    for thread in threads:
        try:
            pids.update(read_file(parent, f"task/{thread}/children").split())
        except OSError:
            continue
    return [child for pid in pids if (child := find(int(pid))) and child.parent == parent]


def is_within(pid: int, root: int) -> bool:
    """Whether the process is `root` or descends from it."""
    while pid != root and pid > 1 and (process := find(pid)):
        pid = process.parent
    return pid == root


def status(pid: int) -> dict[str, int]:
    """The numbers in /proc/PID/status that we use, sizes in bytes; empty if the process is gone."""
    try:
        text = read_file(pid, "status")
    except OSError:
        return {}
    found = re.findall(rb"\n(Tgid|VmHWM|VmRSS|RssFile):\s+(\d+)( kB)?", text)
    return {name.decode(): int(value) * (1024 if unit else 1) for name, value, unit in found}


def has_signal(pid: int, field: str, number: int) -> bool:
    """Whether a set of signals in /proc/PID/status, such as SigCgt for those that it catches, has this one."""
    try:
        signals = re.search(rf"\n{field}:\s+(\w+)".encode(), read_file(pid, "status"))
    except OSError:
        return False
    return bool(signals and int(signals[1], 16) >> (number - 1) & 1)


def owner_of(listed_id: int) -> Process | None:
    """The live process behind an ID from NVML, which some drivers give as a thread's."""
    process = find(status(listed_id).get("Tgid", listed_id))
    return process if process and process.alive else None


def cuda_use(pid: int) -> CudaUse | None:
    """None unless the process has CUDA or NVIDIA's graphics library mapped."""
    try:
        maps = read_file(pid, "maps")
    except (FileNotFoundError, ProcessLookupError):
        return None
    except OSError:  # it is another user's, and unknown is never nothing
        return CudaUse(context=True)
    if not _GPU_LIBRARY.search(maps):
        return None
    lines = (before.rpartition(b"\n")[2] for before in maps.split(b"/dev/nvidia-uvm\n")[:-1])
    sizes = [int(end, 16) - int(start, 16) for start, end in (line.split()[0].split(b"-") for line in lines)]
    return CudaUse(bool(sizes), sum(sizes))


def arguments(pid: int) -> str:
    """Its command line, with a NUL after each argument. Raises OSError if it has none because it runs no program.

    Linux shows no arguments or variables while a program is being loaded, even after Popen has returned. This waits.
    """
    deadline = time.monotonic() + _STARTING_SECONDS
    while not (found := read_file(pid, "cmdline")) and time.monotonic() < deadline:
        os.readlink(f"/proc/{pid}/exe")
        time.sleep(0.001)
    return os.fsdecode(found)


def starting_variable(pid: int, name: str) -> str | None:
    """A variable's value when the process's program was started; None if it was unset or cannot be read."""
    try:
        arguments(pid)
        entries = read_file(pid, "environ").split(b"\0")
    except OSError:
        return None
    prefix = f"{name}=".encode()
    return next((os.fsdecode(entry[len(prefix) :]) for entry in entries if entry.startswith(prefix)), None)


def device_holders() -> list[Process]:
    """Processes that have a GPU's device file open or mapped, or CUDA loaded.

    Any of them can keep a dead process's memory. That is a lead, not proof: NVML's users open
    the same files. Other users' processes are seen only by root. The newest come first.
    """
    found = (process for process in everyone() if process.pid != os.getpid() and _holds_device(process.pid))
    return sorted(found, key=lambda process: -process.started)


def _holds_device(pid: int) -> bool:
    try:
        maps = read_file(pid, "maps")
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return False
    for descriptor in descriptors:
        try:
            maps += b"\n" + os.fsencode(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
        except OSError:
            continue
    return bool(_DEVICE_FILE.search(maps) or _GPU_LIBRARY.search(maps))


def pid_namespace() -> int:
    """Equal for processes that know each other by the same PIDs."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:  # a kernel without namespaces
        return 0


@functools.cache
def boot_id() -> str | None:
    try:
        return read_file("sys", "kernel/random/boot_id").decode().strip()
    except OSError:
        return None
