"""Keras Tuner: a search learns of its hyperparameters from the object that it hands out, and a stage has a copy."""

from typing import Any

from .base import Library, RefusedError


def _refuse(parameter: Any, *_: Any, **__: Any) -> None:
    raise RefusedError(
        "a stage has only a copy of the HyperParameters, so the search would never learn of "
        f"{parameter.name!r}. Ask for the values outside the stage and pass those, or declare them all first and "
        "give them to the tuner as hyperparameters="
    )


def _with_state(value: Any, state: dict[str, Any]) -> Any:
    return (type(value), (), state) if type(value).__name__ == "HyperParameters" else NotImplemented


class KerasTuner(Library):
    name = "keras_tuner"

    def reduce(self, value: Any) -> Any:
        """The copy gives the values that it has, and refuses to add a hyperparameter."""
        return _with_state(value, getattr(value, "__dict__", {}) | {"_register": _refuse})

    def reduce_result(self, value: Any) -> Any:
        return _with_state(
            value, {name: one for name, one in getattr(value, "__dict__", {}).items() if one is not _refuse}
        )
