"""Polars: a LazyFrame stands for files that have not been read yet."""

import re
from typing import Any

from .base import Library

_NO_TEXT = re.compile(r"[\x00-\x1f\ufffd]")
_LARGEST_PLAN = 16 << 20


class Polars(Library):
    name = "polars"

    def paths_in(self, value: Any) -> list[str]:
        """They are spelled out in its stored plan, each after a length that may itself look like a letter."""
        if type(value).__name__ != "LazyFrame":
            return []
        texts = set(_NO_TEXT.split(value.serialize()[:_LARGEST_PLAN].decode(errors="replace")))
        return [one for text in texts for one in (text, text[1:]) if one.strip(".")]
