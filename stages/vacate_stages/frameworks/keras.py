"""Keras 3, and Keras 2 as tf_keras."""

import random
from typing import Any

from .base import Library, Setting, by_functions
from .standard import pythons_generator

_COMMON = {
    "floatx": by_functions("backend.floatx", "backend.set_floatx", "float32"),
    "epsilon": by_functions("backend.epsilon", "backend.set_epsilon", 1e-7),
    "image_data_format": by_functions("backend.image_data_format", "backend.set_image_data_format", "channels_last"),
}


def _state(keras: Any) -> Any:
    return keras.src.backend.common.global_state


def _policy(keras: Any) -> str:
    """The public getter would fix the policy, so that a later set_floatx has no effect."""
    policy = _state(keras).get_global_attribute("dtype_policy")
    return str(policy.name if policy else keras.backend.floatx())


def _global(name: str) -> Setting:
    return Setting(
        lambda keras: _state(keras).get_global_attribute(name),
        lambda keras, value: _state(keras).set_global_attribute(name, value),
        None,
    )


class Keras(Library):
    name = "keras"
    settings = _COMMON | {
        "policy": Setting(_policy, lambda keras, name: keras.mixed_precision.set_global_policy(name), "float32"),
        "flash_attention": _global("flash_attention"),
        "random_seed": _global("global_random_seed"),
        "max_epochs": by_functions("config.max_epochs", "config.set_max_epochs", None),
        "max_steps_per_epoch": by_functions("config.max_steps_per_epoch", "config.set_max_steps_per_epoch", None),
    }
    unkeyed = ("random_seed",)

    def follow_pythons_random(self, module: Any) -> None:
        """Keras 3 has its own generator on the device, and makes the next one from Python's."""
        if hasattr(module, "ops"):
            _state(module).set_global_attribute("global_seed_generator", None)


def _seed_source(keras: Any) -> random.Random:
    """Keras 2 has one only in a thread that has called set_random_seed."""
    holder = keras.src.backend._SEED_GENERATOR
    holder.generator = found = getattr(holder, "generator", None) or random.Random()
    return found


class TfKeras(Library):
    name = "tf_keras"
    settings = _COMMON | {
        "policy": Setting(
            lambda keras: getattr(keras.src.mixed_precision.policy._global_policy, "name", None),
            lambda keras, name: keras.mixed_precision.set_global_policy(name),
            None,
        )
    }
    global_generator = pythons_generator(_seed_source)

    def uses_global_generator(self, module: Any) -> bool:
        return bool(getattr(module.src.backend._SEED_GENERATOR, "generator", None))
