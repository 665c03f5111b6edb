"""Faker: the generator that all its instances share."""

from typing import Any

from .base import Library


class Faker(Library):
    name = "faker.generator"

    def draw_seed(self, module: Any) -> int:
        return int(module.random.getrandbits(62))

    def seed(self, module: Any, seed: int) -> None:
        module.random.seed(seed)
