"""A stage's options, checked where they are given."""

import dataclasses
import difflib
import functools
import inspect
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from vacate_monitors.units import MiB

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(%|b|[kmgt]b|[kmgt]ib?)?")


@dataclass(frozen=True)
class Size:
    """Bytes, or a share of something whose size is known later."""

    amount: float
    is_share: bool = False

    def of(self, whole: int) -> int:
        return int(self.amount * whole if self.is_share else self.amount)


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def parse_size(option: str, value: object) -> Size:
    if isinstance(value, Size):
        return value
    advice = "write it like '512MiB', '4 GB', '1.5GiB' or '50%'" + ", or as 'auto'" * (option == "gpu_memory")
    if _is_auto(value):
        raise ValueError(f"{option} cannot be 'auto', since only gpu_memory is learned; {advice}")
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(f"{option} must be a size, not {value!r}; {advice}")
    if not isinstance(value, str):
        amount = float(value)
    elif not (match := _SIZE.fullmatch(value.strip().lower())):
        raise ValueError(f"{option}={value!r} is not a size; {advice}")
    elif match[2] == "%":
        if not 0 < float(match[1]) <= 100:
            raise ValueError(f"{option}={value!r} must be above 0% and at most 100%")
        return Size(float(match[1]) / 100, is_share=True)
    else:
        unit = match[2] or "b"
        amount = float(match[1]) * (1024 if "i" in unit else 1000) ** "bkmgt".index(unit[0])
    if not MiB <= amount < math.inf:
        raise ValueError(f"{option}={value!r} must be at least 1 MiB, and a bare number means bytes; {advice}")
    return Size(int(amount))


class StageOptions(TypedDict, total=False):
    gpus: int
    gpu_memory: str | int | None
    host_memory: str | int | None
    timeout: float | None
    retries: int
    release_timeout: float
    on_unreleased: Literal["raise", "warn"]
    require_gpu: bool
    gpu_ids: Literal["auto", "uuid", "index"]
    keep_warm: float | None
    env: Mapping[str, str] | None
    preload: Iterable[str] | None
    name: str | None
    version: str | None
    publish_to: str | os.PathLike[str] | None
    setup: Callable[[], object] | None
    priority: int
    queue_timeout: float | None
    profile: bool


@dataclass(frozen=True)
class Options:
    gpus: int = 1
    gpu_memory: Size | None = None
    host_memory: Size | None = None
    timeout: float | None = None
    retries: int = 0
    release_timeout: float = 120.0
    on_unreleased: str = "raise"
    require_gpu: bool = False
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    preload: tuple[str, ...] | None = None
    name: str | None = None
    version: str | None = None
    gpu_ids: str = "auto"
    keep_warm: float | None = None
    learns_budget: bool = False  # gpu_memory was given as "auto", and is None
    publish_to: str | None = None
    setup: Callable[[], object] | None = None
    priority: int = 0
    has_own_gpus: bool = False  # `gpus` was given, so it holds whatever Ray has allotted
    queue_timeout: float | None = None
    profile: bool = False

    def changed(self, given: Mapping[str, Any]) -> "Options":
        """A copy with the `given` options. Raises TypeError or ValueError for a bad one."""
        for option in given.keys() - _CHECKS.keys():
            close = difflib.get_close_matches(option, _CHECKS, 1)
            advice = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(_CHECKS)}"
            raise TypeError(f"{option!r} is not a stage option; {advice}")
        checked: dict[str, Any] = {option: _CHECKS[option](option, value) for option, value in given.items()}
        checked["has_own_gpus"] = self.has_own_gpus or "gpus" in given
        if "gpu_memory" in given:
            checked["learns_budget"] = _is_auto(given["gpu_memory"])
        options = dataclasses.replace(self, **checked)
        if options.require_gpu and not options.gpus:
            raise ValueError("require_gpu=True contradicts gpus=0; drop one of them")
        return options

    def environment(self) -> dict[str, str]:
        raw = getattr(os.environ, "_data", None)
        return {**(os.environ if raw is None else _decoded(tuple(raw.items()))), **self.env}


@functools.lru_cache(maxsize=1)
def _decoded(variables: tuple[tuple[bytes, bytes], ...]) -> dict[str, str]:
    """Cached, since decoding the environment for each call would take a twentieth of a short stage's time."""
    return {os.fsdecode(name): os.fsdecode(value) for name, value in variables}


def _typed(option: str, value: Any, kinds: Any, what: str) -> Any:
    if not isinstance(value, kinds) or (isinstance(value, bool) and kinds is not bool):
        raise TypeError(f"{option} must be {what}, not {value!r}")
    return value


def positive_count(option: str, value: Any, alternative: str = "") -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{option} must be a whole number from 1 up{alternative}, not {value!r}")
    return int(value)


def _flag(option: str, value: Any) -> bool:
    return bool(_typed(option, value, bool, "True or False"))


def _count(option: str, value: Any) -> int:
    if _typed(option, value, numbers.Integral, "a whole number") < 0:
        raise ValueError(f"{option} must be 0 or more, not {value}")
    return int(value)


def _priority(option: str, value: Any) -> int:
    if abs(_typed(option, value, numbers.Integral, "a whole number")) > 10**9:
        raise ValueError(f"{option} must be between -1,000,000,000 and 1,000,000,000, not {value}")
    return int(value)


def _seconds(option: str, value: Any) -> float:
    if not _typed(option, value, numbers.Real, "a number of seconds") >= 0:
        raise ValueError(f"{option} must be 0 seconds or more, not {value}")
    return float(value)


def _timeout(option: str, value: Any) -> float | None:
    if value is not None and _seconds(option, value) == 0:
        raise ValueError(f"{option} must be above 0 seconds; for no limit, use None")
    return None if value in (None, math.inf) else float(value)


def _idle_seconds(option: str, value: Any) -> float | None:
    return None if value is None else _seconds(option, value) or None


def _size(option: str, value: Any) -> Size | None:
    return None if value is None or (option == "gpu_memory" and _is_auto(value)) else parse_size(option, value)


def _one_of(choices: tuple[str, ...], option: str, value: Any) -> str:
    if value not in choices:
        raise ValueError(f"{option} must be {', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}, not {value!r}")
    return str(value)


def _setup(option: str, value: Any) -> Any:
    what = "a function that takes no arguments (functools.partial can give it some)"
    if value is not None:
        try:
            inspect.signature(_typed(option, value, Callable, what), follow_wrapped=False).bind()
        except TypeError:
            raise TypeError(f"{option} must be {what}, not {value!r}") from None
        except ValueError:  # it is built in, and has no signature
            pass
    return value


def _env(option: str, value: Any) -> dict[str, str]:
    env = {} if value is None else dict(_typed(option, value, Mapping, "a dict of strings"))
    for name, text in env.items():
        if not isinstance(name, str) or not isinstance(text, str):
            raise TypeError(f"{option} must map strings to strings, and its entry {name!r} does not; use str()")
        if not name or "=" in name or "\0" in name + text:
            raise ValueError(f"{option} has the entry {name!r}; a name must have no '=', and nothing may have a NUL")
    return env


def _modules(option: str, value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    if isinstance(value, str):
        raise TypeError(f"{option} must be a list of module names; write [{value!r}]")
    names = tuple(_typed(option, value, Iterable, "a list of module names"))
    for name in names:
        if not all(part.isidentifier() for part in _typed(option, name, str, "a list of module names").split(".")):
            raise ValueError(f"{option} has {name!r}, which is not a module name")
    return names


def _text(option: str, value: Any) -> str | None:
    if value is not None and not _typed(option, value, str, "a string") and option == "name":
        raise ValueError("name must not be empty")
    return None if value is None else str(value)


def _path(option: str, value: Any) -> str | None:
    path = None if value is None else os.fsdecode(_typed(option, value, str | os.PathLike, "a path"))
    if path is not None and (not path or "://" in path or "\0" in path):
        raise ValueError(f"{option} must be the path of a folder on a local or mounted file system, not {value!r}")
    return path and os.path.expanduser(path)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "gpus": _count,
    "gpu_memory": _size,
    "host_memory": _size,
    "timeout": _timeout,
    "retries": _count,
    "release_timeout": _seconds,
    "keep_warm": _idle_seconds,
    "on_unreleased": functools.partial(_one_of, ("raise", "warn")),
    "gpu_ids": functools.partial(_one_of, ("auto", "uuid", "index")),
    "require_gpu": _flag,
    "profile": _flag,
    "env": _env,
    "preload": _modules,
    "name": _text,
    "version": _text,
    "publish_to": _path,
    "setup": _setup,
    "priority": _priority,
    "queue_timeout": lambda option, value: None if value is None else _seconds(option, value),
}
