"""MLflow: the caller's active run gets what the stage logs."""

import atexit
from typing import Any

from .base import Library, Setting


def _active_run(mlflow: Any) -> tuple[str, str] | None:
    return (mlflow.get_tracking_uri(), run.info.run_id) if (run := mlflow.active_run()) else None


class _Joined:
    """start_run would make the worker end the caller's run as it exits."""

    def __init__(self) -> None:
        self._stack: list[Any] = []
        self._run: Any = None

    def __call__(self, mlflow: Any, run: tuple[str, str] | None) -> None:
        self._leave()
        if run:
            mlflow.set_tracking_uri(run[0])
            self._stack = mlflow.tracking.fluent._active_run_stack.get()
            self._run = mlflow.ActiveRun(mlflow.get_run(run[1]))
            self._stack.insert(0, self._run)
            atexit.register(self._leave)

    def _leave(self) -> None:
        self._stack[:] = [one for one in self._stack if one is not self._run]


class MLflow(Library):
    name = "mlflow"
    settings = {"run": Setting(_active_run, _Joined(), None)}
    unkeyed = ("run",)
