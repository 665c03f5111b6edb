"""NumPy: how it treats floating-point errors, how it prints, and its random generators."""

from typing import Any

from .base import GeneratorKind, Library, Setting, by_functions

_PRINTING: dict[str, Any] = {"precision": 8, "threshold": 1000, "edgeitems": 3, "linewidth": 75, "suppress": False}
_PRINTING |= {"floatmode": "maxprec", "sign": "-", "legacy": False, "formatter": None}


class NumPy(Library):
    name = "numpy"
    settings = {
        "errors": Setting(
            lambda np: np.geterr(),
            lambda np, actions: np.seterr(**actions),
            {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
        ),
        "error_callback": by_functions("geterrcall", "seterrcall", None),
        "printing": Setting(
            lambda np: {name: one for name, one in np.get_printoptions().items() if name in _PRINTING},
            lambda np, options: np.set_printoptions(**options),
            _PRINTING,
        ),
    }


class NumPyRandom(Library):
    name = "numpy.random"

    def draw_seed(self, module: Any) -> int:
        return int(module.randint(1 << 62, dtype="int64"))

    def seed(self, module: Any, seed: int) -> None:
        module.seed(divmod(seed, 1 << 32))

    def generator_kinds(self, module: Any) -> list[GeneratorKind]:
        """A Generator has no state but that of its BitGenerator."""

        def seed_bits(bits: Any, seed: int) -> None:
            bits.__setstate__(type(bits)(seed).__getstate__())

        def seed_legacy(legacy: Any, seed: int) -> None:
            legacy.__setstate__(module.RandomState(type(legacy._bit_generator)(seed)).__getstate__())

        return [
            GeneratorKind(kind, lambda one: one.__getstate__(), lambda one, state: one.__setstate__(state), seed)
            for kind, seed in ((module.BitGenerator, seed_bits), (module.RandomState, seed_legacy))
        ]
