"""A column that cannot be read stops the job only if the function uses it."""

from collections.abc import Callable, Collection
from typing import Any

import tensorflow_transform as tft
from tensorflow_transform import impl_helper
from tensorflow_transform.tf_metadata import schema_utils


class _Watched(dict[str, Any]):
    def __init__(self, inputs: dict[str, Any], asked: set[str]) -> None:
        super().__init__(inputs)
        self._asked = asked

    def __getitem__(self, name: str) -> Any:
        self._asked.add(name)
        return super().__getitem__(name)


def used_among(names: Collection[str], function: Callable[..., Any], schema: Any) -> list[str]:
    """Which of these columns reach an output or an analyser."""
    asked: set[str] = set()
    spec = impl_helper.get_type_specs_from_feature_specs(schema_utils.schema_as_feature_spec(schema).feature_spec)

    def watched(inputs: dict[str, Any]) -> Any:
        return function(_Watched(inputs, asked))

    try:
        used = {*tft.get_transform_input_columns(watched, spec), *tft.get_analyze_input_columns(watched, spec)}
    except Exception as error:
        if asked.isdisjoint(names):
            error.add_note(f"vacate: these columns cannot be read, and were stand-ins: {', '.join(map(repr, names))}.")
            raise
        used = asked  # the function may have failed on a stand-in of the wrong type
    return [name for name in names if name in used]
