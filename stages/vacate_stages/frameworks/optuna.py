"""Optuna: a copy of a trial reaches its study only through a shared storage."""

from typing import Any

from .base import Library, RefusedError


class Optuna(Library):
    name = "optuna"

    def reduce(self, value: Any) -> Any:
        if type(value).__name__ == "Trial" and type(value.storage).__name__ == "InMemoryStorage":
            raise RefusedError(
                "a copy of an Optuna trial cannot reach a study that is in memory, so its parameters would be lost. "
                "Ask the trial for its values outside the stage and pass those, "
                "or use create_study(storage='sqlite:///study.db')"
            )
        return NotImplemented
