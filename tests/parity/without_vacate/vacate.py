"""Stands in for vacate, so that the same project makes plain calls."""

from types import SimpleNamespace


def stage(**options):
    def decorate(function):
        function.bind = function
        function.map = SimpleNamespace(bind=lambda items, **options: list(map(function, items)))
        return function

    return decorate


def run(value, **options):
    return SimpleNamespace(value=value, reports=[])
