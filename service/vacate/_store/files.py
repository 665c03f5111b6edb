"""Small rules for what vacate stores: safe names, writes that are whole or absent, and reads that are checked."""

import json
import os
import re
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from . import syncing

T = TypeVar("T")


class Versioned(msgspec.Struct):
    """All that is known of a stored record before its format is."""

    format: Any


def unique_name(stage: str) -> str:
    """A file name that people can recognise, whatever the stage is called."""
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', stage).strip('_-')[:40] or 'stage'}-{uuid.uuid4().hex[:12]}"


def encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def to_json(content: Any, **layout: Any) -> str:
    # The standard library does the text, since msgspec refuses the lone surrogates that file names can have.
    return json.dumps(msgspec.to_builtins(content), **layout)


def from_json(text: bytes, kind: type[T], migrate: Callable[[Any], Any] = lambda stored: stored) -> T | None:
    """The record, or None if the text is damaged or does not have the fields and types of `kind`."""
    try:
        return msgspec.convert(migrate(json.loads(text)), kind, str_keys=True)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, msgspec.ValidationError):
        return None


def write_json(path: Path, content: Any, *, readable: bool = False, durable: bool = False, mode: int = 0) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        text = to_json(content, indent=2, sort_keys=True) + "\n" if readable else to_json(content)
        draft.write_text(text, encoding="utf-8")
        if mode:
            draft.chmod(mode)
        if durable:
            syncing.sync(draft)
        os.replace(draft, path)
        if durable:
            syncing.sync(path.parent)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
