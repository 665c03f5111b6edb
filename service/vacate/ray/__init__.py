"""Stages in a Ray program's own tasks and actors. Importing this does not import Ray."""

from ._isolate import isolate

__all__ = ["isolate"]
