"""An Optuna sweep that outlives trials which run out of memory, and prunes between epochs.

    pip install optuna
    python docs/examples/sweep.py

The trial stays in this process. A stage would get a copy of it, and the study would never hear of what that copy
suggested or reported.
"""

import numpy as np
import optuna

import vacate


class Trainer:
    """Put your own model here. It lives in the session's worker."""

    def __init__(self, width, rate):
        self.weights, self.rate = np.ones(width), rate

    def epoch(self):
        self.weights *= 1 - self.rate
        return float(self.weights.mean())


def objective(trial):
    width, rate = trial.suggest_categorical("width", [1, 4, 32]), trial.suggest_float("rate", 0.01, 0.5)
    with vacate.stage(Trainer, gpu_memory="8GiB").session(width, rate) as trainer:
        for epoch in range(5):
            trial.report(loss := trainer.epoch(), epoch)
            if trial.should_prune():
                raise optuna.TrialPruned  # leaving the block ends the worker, and waits for its memory
    return loss


def main():
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0), pruner=optuna.pruners.MedianPruner(2))
    study.optimize(objective, n_trials=12, catch=vacate.MemoryLimitError)
    return study


if __name__ == "__main__":
    print(main().best_params)
