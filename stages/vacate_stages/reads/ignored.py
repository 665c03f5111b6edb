"""Files and variables that a process reads, but that are no input of a stage."""

import os
import sys
from collections.abc import Mapping

from ..users_code import is_users_file

_NO_FILES = ("/proc/", "/sys/", "/dev/")
_SYSTEM = ("/etc/", "/usr/lib", "/usr/share/", "/usr/bin/", "/usr/local/cuda", "/lib/", "/lib64/", "/bin/", "/run/")
_HOMES = ("HF_HOME", "KERAS_HOME", "TORCH_HOME", "MPLCONFIGDIR", "XDG_CONFIG_HOME")
_OUR_VARIABLES = (
    *("VACATE_", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "PYTHONPATH"),
    *("TF_FORCE_GPU_ALLOW_GROWTH", "XLA_PYTHON_CLIENT_", "XLA_CLIENT_", "CUPY_GPU_MEMORY_LIMIT"),
)
PASSING_ON_VARIABLES = frozenset({"get", "getenv", "setdefault", "pop", "__contains__", "expandvars", "expanduser"})
_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def is_set_by_us(variable: str) -> bool:
    return variable.startswith(_OUR_VARIABLES)


def is_users_code(namespace: Mapping[str, object], filename: str) -> bool:
    is_ours = str(namespace.get("__package__")).lstrip("_").partition(".")[0].startswith("vacate")
    return not (is_ours or filename.startswith(("<frozen ", _OURS))) and is_users_file(filename)


def is_never_input(path: str, workspace: str) -> bool:
    """Whether a file is of a kind that never counts, such as an earlier stage's result, which the key covers."""
    stored = (f"{workspace}/{name}/" for name in ("attempts", "checkpoints", "runs", "published", "withheld"))
    is_device = path.startswith(_NO_FILES) and not path.startswith("/dev/shm/")
    is_scratch = "/vacate-scratch-" in path or "/__pycache__/" in path
    return is_device or is_scratch or f"{path}/".startswith(tuple(stored)) or not is_users_file(path)


def may_be_named_input(path: str, cwd: str, workspace: str) -> bool:
    """Whether a path may be an input if a text merely names it. A folder such as `.` or `/tmp` may not."""
    is_above_us = any(f"{one}/".startswith(os.path.join(path, "")) for one in (cwd, workspace, os.path.expanduser("~")))
    is_the_systems = os.path.isdir(path) and (path.count("/") == 1 or is_a_librarys_own(path, cwd))
    return not (is_above_us or is_the_systems or is_never_input(path, workspace))


def is_a_librarys_own(path: str, cwd: str) -> bool:
    """Whether it lies among the system's files, or in a cache or a hidden folder of the user's home."""
    home = os.path.join(os.environ.get("HOME", "/root"), "")
    roots = [*_SYSTEM, f"{sys.prefix}/lib/", f"{sys.prefix}/bin/", f"{sys.prefix}/share/"]
    roots += [f"{value}/" for name, value in os.environ.items() if value and (name in _HOMES or "CACHE" in name)]
    if path.startswith(f"{home}."):
        roots.append(home + path.removeprefix(home).partition("/")[0])
    for mark in ("/.cache/", "/torchinductor_"):
        roots += [path[: path.index(mark) + len(mark)]] if mark in path else []
    return any(f"{path}/".startswith(root) and not f"{cwd}/".startswith(root) for root in roots)
