import numpy as np
from pydantic_settings import BaseSettings, SettingsConfigDict


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FORECAST_", env_file=".env", extra="ignore")
    tax: float = 0.0


SETTINGS = Settings()
RATE = 1
ROUND = round
WEIGHTS = np.ones(1 << 18)
