"""gin: its bindings, constants and current scope."""

from typing import Any

from .base import Library, Setting


def _bind(gin: Any, bindings: dict[Any, Any]) -> None:
    """bind_parameter would refuse a configurable that the worker has not imported yet, or that is in the script."""
    gin.config._CONFIG.clear()
    gin.config._CONFIG.update({selector: dict(values) for selector, values in bindings.items()})


def _define(gin: Any, constants: dict[str, Any]) -> None:
    for name, value in constants.items():
        gin.config._CONSTANTS[name] = value


class Gin(Library):
    name = "gin"
    settings = {
        "bindings": Setting(lambda gin: {key: dict(one) for key, one in gin.config._CONFIG.items()}, _bind, {}),
        "constants": Setting(
            lambda gin: {name: one for name, one in gin.config._CONSTANTS.items() if one is not gin.REQUIRED},
            _define,
            {},
        ),
        "scope": Setting(
            lambda gin: gin.current_scope(), lambda gin, scope: gin.config._SCOPE_MANAGER.enter_scope(scope), []
        ),
    }
    keeps_its_globals = True
