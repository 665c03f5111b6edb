"""Python's own random numbers, decimal arithmetic and loggers."""

import sys
from collections.abc import Callable
from typing import Any

from .base import GeneratorKind, Library, Setting


def pythons_generator(find: Callable[[Any], Any]) -> GeneratorKind:
    """For a `random.Random` that `find` leads to."""
    return GeneratorKind(
        lambda owner: find(owner).getstate(),
        lambda owner, state: find(owner).setstate(state),
        lambda owner, seed: find(owner).seed(seed),
        lambda owner: find(owner).random(),
    )


class Random(Library):
    name = "random"
    global_generator = pythons_generator(lambda random: random._inst)

    def generator_kinds(self, module: Any) -> dict[type, GeneratorKind]:
        return {module.Random: pythons_generator(lambda one: one)}


def _of_context(field: str, default: Any) -> Setting:
    return Setting(
        lambda decimal: getattr(decimal.getcontext(), field),
        lambda decimal, value: setattr(decimal.getcontext(), field, value),
        default,
    )


class Decimal(Library):
    name = "decimal"
    settings = {
        "prec": _of_context("prec", 28),
        "rounding": _of_context("rounding", "ROUND_HALF_EVEN"),
        "Emin": _of_context("Emin", -999999),
        "Emax": _of_context("Emax", 999999),
        "traps": Setting(
            lambda decimal: sorted(signal.__name__ for signal, on in decimal.getcontext().traps.items() if on),
            lambda decimal, names: setattr(
                context := decimal.getcontext(), "traps", {one: one.__name__ in names for one in context.traps}
            ),
            ["DivisionByZero", "InvalidOperation", "Overflow"],
        ),
    }


class Logging(Library):
    name = "logging"

    def is_plain(self, value: Any) -> bool:
        """A logger is pickled as its name."""
        logging = sys.modules["logging"]
        return type(value) in (logging.Logger, logging.RootLogger) and logging.getLogger(value.name) is value
