"""Keep a stage on the devices that are watched for it.

Scripts often set CUDA_VISIBLE_DEVICES to a number. In a worker that could pick a GPU on which the
stage has no lease and gets no verdict. Here such a value chooses among the stage's own devices.
"""

import os

from .caps import DEVICES

_VARIABLE = "CUDA_VISIBLE_DEVICES"


def confine(value: str, ours: list[str]) -> str:
    chosen = []
    for entry in (part.strip() for part in value.split(",")):
        if entry in ours:  # also an index, if the stage asked for its devices by index
            matches = [entry]
        elif entry.isdecimal():
            matches = ours[int(entry) : int(entry) + 1]
        elif entry.startswith(("GPU-", "MIG-")):
            matches = [uuid for uuid in ours if uuid.startswith(entry)]
        else:  # as for CUDA, an invalid entry ends the list
            break
        if not matches:  # it names a device as the whole machine knows it, and the choice is already made
            return ",".join(ours)
        chosen.append(matches[0])
    return ",".join(chosen)


def install() -> None:
    if DEVICES not in os.environ:
        return
    plain = type(os.environ)
    ours = [uuid for uuid in os.environ[DEVICES].split(",") if uuid]

    def assign(environ: "os._Environ[str]", name: str, value: str) -> None:
        plain.__setitem__(environ, name, confine(value, ours) if name == _VARIABLE and type(value) is str else value)

    def remove(environ: "os._Environ[str]", name: str) -> None:
        plain.__delitem__(environ, name)
        if name == _VARIABLE:  # without it, CUDA would offer every device
            os.putenv(name, ",".join(ours))

    os.environ.__class__ = type(plain.__name__, (plain,), {"__setitem__": assign, "__delitem__": remove})
    os.environ[_VARIABLE] = os.environ.get(_VARIABLE, ",".join(ours))
