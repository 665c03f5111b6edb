"""Choose the modules for a stage's template: those named, or those found and those seen before."""

from collections.abc import Hashable

from vacate_stages import users_code
from vacate_stages.preload import libraries, needs
from vacate_stages.process import launcher

from ..spec import StageSpec

_OURS = "vacate._api"
_MOST_REMEMBERED = 1000
_imported_last_time: dict[Hashable, frozenset[str]] = {}  # by a function's code


def modules_for(spec: StageSpec, found: frozenset[str] | None) -> list[str]:
    if spec.options.preload is not None:
        return [_OURS, *spec.options.preload]
    if found is None:
        return [_OURS]
    seen = _imported_last_time.get(_code_of(spec), frozenset())
    # A quick library is not worth a second start of the slow ones.
    worth_it = libraries.is_light(found) or not libraries.is_light(seen - found)
    return [_OURS, *sorted(found | seen if worth_it else found)]


def _code_of(spec: StageSpec) -> Hashable:
    return tuple(getattr(one, "__code__", one) for one in spec.code) or getattr(spec.function, "__code__", None)


def learn(spec: StageSpec, imported: frozenset[str]) -> None:
    """Remember imports that no reading of the code can find, such as those of a helper imported late."""
    slow = imported & libraries.SLOW
    if imported and (code := _code_of(spec)) is not None:
        if len(_imported_last_time) >= _MOST_REMEMBERED:
            _imported_last_time.clear()
        _imported_last_time[code] = _imported_last_time.get(code, frozenset()) | (slow or imported)


def prepare_for_next(spec: StageSpec, found: frozenset[str] | None, library: str) -> None:
    """A worker is importing a slow library. Its next call's template does so at the same time, not afterwards."""
    may_choose = spec.options.preload is None and spec.service.has_one_job
    if found is not None and may_choose and users_code.is_library(library):
        launcher.warm_up(modules_for(spec, found | {library}), spec.options.environment(), makes_room=True)


def warm_up(specs: list[StageSpec]) -> None:
    """Import the libraries of stages that will run soon. The widest template serves the others, so it starts first."""
    found = (libraries.in_import_order(modules_for(one, needs.needed_by([one.function], []))) for one in specs)
    for modules, spec in sorted(zip(found, specs, strict=True), key=lambda need: -len(need[0])):
        if not libraries.is_light(modules):
            launcher.warm_up(modules, spec.options.environment())
