"""Weights & Biases: the caller's active run gets what the stage logs, through the caller's service process."""

from typing import Any

from .base import Library, Setting

_DISABLED = ""


def _active_run(wandb: Any) -> str | None:
    return None if wandb.run is None else _DISABLED if wandb.run.settings.mode == "disabled" else str(wandb.run.id)


def _join(wandb: Any, run_id: str | None) -> None:
    wandb.sdk.lib.module.unset_globals()
    if run_id == _DISABLED:
        wandb.init(mode="disabled")
    elif run_id:
        wandb.attach(run_id)


class WeightsAndBiases(Library):
    name = "wandb"
    settings = {"run": Setting(_active_run, _join, None)}
    unkeyed = ("run",)
