import math
import sys

import hydra
import numpy as np
from hydra.utils import to_absolute_path
from omegaconf import OmegaConf

import vacate

from . import settings, steps

OmegaConf.register_new_resolver("twice", lambda number: 2 * number)


@hydra.main(version_base="1.3", config_path="conf", config_name="config")
def main(config):
    np.random.seed(0)
    settings.RATE, settings.ROUND, settings.WEIGHTS[-1] = config.rate, math.floor, 1.5
    graph = steps.total.bind(steps.price.map.bind(steps.load.bind(config), concurrency=1), config)
    ran = vacate.run(graph, workspace=to_absolute_path(".vacate"), resume=True)
    print("result:", ran.value, steps.price(1), np.random.permutation(5))
    print("computed:", *(report.stage for report in ran.reports if report.status != "reused"), file=sys.stderr)


main()
