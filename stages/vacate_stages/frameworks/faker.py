"""Faker: the generator that all its instances share."""

from .base import Library
from .standard import pythons_generator


class Faker(Library):
    name = "faker.generator"
    global_generator = pythons_generator(lambda module: module.random)
