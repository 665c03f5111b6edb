"""Prefect 3. `python prefect_flow.py` serves the flow, and `prefect deployment run nightly/gpu` starts it."""

import steps
from prefect import flow, task

preprocess, train = task(steps.preprocess), task(steps.train)


@flow
def nightly():
    return train(preprocess("monday"))


if __name__ == "__main__":
    nightly.serve(name="gpu")
