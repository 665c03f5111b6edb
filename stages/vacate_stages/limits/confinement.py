"""Keep a stage on the devices that are watched for it, and within its caps.

Scripts often set CUDA_VISIBLE_DEVICES to a number. In a worker that could pick a GPU on which the
stage has no lease and gets no verdict. Here such a value chooses among the stage's own devices.
"""

import os

from ..frameworks import FRAMEWORKS
from .caps import CAPS, DEVICES

_VARIABLE = "CUDA_VISIBLE_DEVICES"
_ORDER = "CUDA_DEVICE_ORDER"


def confine(value: str, ours: list[str]) -> str:
    """Numbers are the devices' own indices if all of them are among ours, and otherwise count within ours."""
    chosen, entries = [], [part.strip() for part in value.split(",")]
    are_own_names = all(entry in ours for entry in entries if entry.isdecimal())
    for entry in entries:
        if entry in ours and (are_own_names or not entry.isdecimal()):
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


def unambiguous(names: list[str]) -> list[str]:
    """In this order, a number that is both one of the indices and a position among them means one device either way."""
    positions = [str(number) for number in range(len(names))]
    others = (name for name in names if name not in positions)
    return [position if position in names else next(others) for position in positions]


def install() -> None:
    if DEVICES not in os.environ:
        return
    plain = type(os.environ)
    ours = [uuid for uuid in os.environ[DEVICES].split(",") if uuid]

    order = os.environ.get(_ORDER) if any(map(str.isdecimal, ours)) else None  # indices hold in one order only
    capped = FRAMEWORKS if CAPS in os.environ else ()

    def assign(environ: "os._Environ[str]", name: str, value: str) -> None:
        value = order if name == _ORDER and order else value
        plain.__setitem__(environ, name, confine(value, ours) if name == _VARIABLE and type(value) is str else value)
        for framework in capped:
            framework.mind_variable(environ, name)

    def remove(environ: "os._Environ[str]", name: str) -> None:
        plain.__delitem__(environ, name)
        if name == _VARIABLE:  # without it, CUDA would offer every device
            os.putenv(name, ",".join(ours))
        elif name == _ORDER and order:
            os.putenv(name, order)

    os.environ.__class__ = type(plain.__name__, (plain,), {"__setitem__": assign, "__delitem__": remove})
    os.environ[_VARIABLE] = os.environ.get(_VARIABLE, ",".join(ours))
    for name in [name for name in os.environ if name.startswith("XLA_CLIENT_")]:  # its parent may have added it
        os.environ[name] = os.environ[name]
