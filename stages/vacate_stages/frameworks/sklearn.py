"""scikit-learn: all its configuration."""

from typing import Any

from .base import Library


class ScikitLearn(Library):
    name = "sklearn"

    def read_settings(self, module: Any) -> dict[str, Any]:
        return dict(module.get_config())

    def default_of(self, module: Any, name: str) -> Any:
        return module._config._global_config[name]  # each thread changes a copy of its own

    def write_setting(self, module: Any, name: str, value: Any) -> None:
        module.set_config(**{name: value})
