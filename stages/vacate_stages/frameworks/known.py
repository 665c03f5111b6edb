"""Every library whose settings, seeds or objects need care on their way to a worker."""

import sys
from typing import Any

from . import (
    FRAMEWORKS,
    absl,
    datasets,
    faker,
    gin,
    hydra,
    keras,
    keras_tuner,
    matplotlib,
    mlflow,
    numpy,
    omegaconf,
    optuna,
    pandas,
    polars,
    sklearn,
    standard,
    wandb,
)
from .base import Library

LIBRARIES: dict[str, Library] = {
    library.name: library
    for library in (
        standard.Random(),
        standard.Decimal(),
        standard.Logging(),
        numpy.NumPy(),
        numpy.NumPyRandom(),
        *FRAMEWORKS,
        keras.Keras(),
        keras.TfKeras(),
        pandas.Pandas(),
        polars.Polars(),
        matplotlib.Matplotlib(),
        sklearn.ScikitLearn(),
        faker.Faker(),
        absl.Flags(),
        gin.Gin(),
        mlflow.MLflow(),
        wandb.WeightsAndBiases(),
        optuna.Optuna(),
        keras_tuner.KerasTuner(),
        omegaconf.OmegaConf(),
        hydra.Hydra(),
        datasets.Datasets(),
    )
}
_BY_PACKAGE = {name.partition(".")[0]: library for name, library in reversed(LIBRARIES.items())}


def imported() -> list[tuple[Library, Any]]:
    """The known libraries that are imported, each with its module. One that is still importing is left out."""
    found = [(library, module) for name, library in LIBRARIES.items() if (module := sys.modules.get(name)) is not None]
    return [(library, module) for library, module in found if not _is_loading(module)]


def _is_loading(module: Any) -> bool:
    return getattr(getattr(module, "__spec__", None), "_initializing", False) is True


def owner_of(module_name: object) -> Library | None:
    return _BY_PACKAGE.get(str(module_name).partition(".")[0])
