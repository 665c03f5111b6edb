import os

import polars as pl
from dotenv import dotenv_values
from hydra.utils import get_original_cwd, to_absolute_path

import vacate

from . import settings


@vacate.stage(gpus=0)
def load(config):
    with open(to_absolute_path(config.data), "rb") as file:
        return pl.read_csv(file).filter(pl.col("amount") >= config.least)["amount"].to_list()


@vacate.stage(gpus=0)
def price(amount):
    return settings.ROUND(amount * settings.RATE * settings.WEIGHTS[-1] * (1 + settings.SETTINGS.tax))


@vacate.stage(gpus=0)
def total(prices, config):
    shop = dotenv_values(f"{get_original_cwd()}/.env").get("SHOP")
    return f"{sum(prices)} {config.currency} at {shop} in {os.environ.get('REGION')} by {config.job}"
