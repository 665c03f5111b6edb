"""Choose the modules for a stage's template: those named, or those found and those seen before."""

from collections.abc import Hashable

from vacate_stages.preload import libraries
from vacate_stages.process import launcher

from .spec import StageSpec

_OURS = "vacate._api"
_MOST_REMEMBERED = 1000
_imported_last_time: dict[Hashable, frozenset[str]] = {}  # by a function's code


def modules_for(spec: StageSpec, found: frozenset[str] | None) -> list[str]:
    if spec.options.preload is not None:
        return [_OURS, *spec.options.preload]
    seen = _imported_last_time.get(getattr(spec.function, "__code__", None), frozenset())
    return [_OURS, *(() if found is None else sorted(found | seen))]


def learn(spec: StageSpec, imported: frozenset[str]) -> None:
    """Remember imports that no reading of the code can find, such as those of a helper imported late."""
    if imported and (code := getattr(spec.function, "__code__", None)) is not None:
        if len(_imported_last_time) >= _MOST_REMEMBERED:
            _imported_last_time.clear()
        _imported_last_time[code] = _imported_last_time.get(code, frozenset()) | imported


def warm_up(specs: list[StageSpec]) -> None:
    """Import the libraries of stages that will run soon. The widest template serves the others, so it starts first."""
    found = (libraries.in_import_order(modules_for(one, libraries.needed_by([one.function], []))) for one in specs)
    for modules, spec in sorted(zip(found, specs, strict=True), key=lambda need: -len(need[0])):
        if not libraries.is_light(modules):
            launcher.warm_up(modules, spec.options.environment())
