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


def _set_global_state(random: Any, state: dict[str, Any]) -> None:
    if type(random.get_bit_generator()).__name__ != state["bit_generator"]:
        random.set_bit_generator(getattr(random, state["bit_generator"])())
    random.set_state(state)


def _set_spawned(sequence: Any, count: int) -> None:
    """A SeedSequence changes only in how many children it has spawned, which must fit in 32 bits."""
    sequence.__init__(**sequence.state | {"n_children_spawned": count})


class NumPyRandom(Library):
    name = "numpy.random"
    global_generator = GeneratorKind(
        lambda random: random.get_state(legacy=False),
        _set_global_state,
        lambda random, seed: random.seed(divmod(seed, 1 << 32)),
        lambda random: random.random_sample(),
    )

    def generator_kinds(self, module: Any) -> dict[type, GeneratorKind]:
        """A Generator has no state but that of its BitGenerator."""

        def seed_bits(bits: Any, seed: int) -> None:
            bits.__setstate__(type(bits)(seed).__getstate__())

        def seed_legacy(legacy: Any, seed: int) -> None:
            legacy.__setstate__(module.RandomState(type(legacy._bit_generator)(seed)).__getstate__())

        by_pickle = (lambda one: one.__getstate__()), (lambda one, state: one.__setstate__(state))
        return {
            module.BitGenerator: GeneratorKind(*by_pickle, seed_bits),
            module.RandomState: GeneratorKind(*by_pickle, seed_legacy),
            module.SeedSequence: GeneratorKind(
                lambda one: one.n_children_spawned, _set_spawned, lambda one, seed: _set_spawned(one, seed >> 32)
            ),
        }
