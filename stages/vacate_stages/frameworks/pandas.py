"""pandas: all its options."""

import functools
import operator
import warnings
from typing import Any

from .base import Library


class Pandas(Library):
    name = "pandas"

    def read_settings(self, module: Any) -> dict[str, Any]:
        """get_option searches by pattern, and warns of each deprecated option."""
        config = module._config.config
        names = config._registered_options
        return {name: functools.reduce(operator.getitem, name.split("."), config._global_config) for name in names}

    def default_of(self, module: Any, name: str) -> Any:
        return module._config.config._registered_options[name].defval

    def write_setting(self, module: Any, name: str, value: Any) -> None:
        with warnings.catch_warnings(action="ignore"):  # the caller has had them
            module.set_option(name, value)
