"""Metaflow. Run it with `python metaflow_flow.py run`."""

import steps
from metaflow import FlowSpec, step


class Nightly(FlowSpec):
    @step
    def start(self):
        self.features = steps.preprocess("monday")
        self.next(self.end)

    @step
    def end(self):
        self.score = steps.train(self.features)


if __name__ == "__main__":
    Nightly()
