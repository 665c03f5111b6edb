"""Python's own random numbers and decimal arithmetic."""

from typing import Any

from .base import GeneratorKind, Library, Setting


class Random(Library):
    name = "random"

    def draw_seed(self, module: Any) -> int:
        return int(module.getrandbits(62))

    def seed(self, module: Any, seed: int) -> None:
        module.seed(seed)

    def generator_kinds(self, module: Any) -> list[GeneratorKind]:
        return [
            GeneratorKind(
                module.Random,
                lambda one: one.getstate(),
                lambda one, state: one.setstate(state),
                lambda one, seed: one.seed(seed),
            )
        ]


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
