"""Airflow 3. Put this file and steps.py in the DAGs folder."""

import steps
from airflow.sdk import dag, task


@dag(schedule=None)
def nightly():
    @task
    def preprocess():
        return steps.preprocess("monday")

    @task
    def train(features):
        return steps.train(features)

    @task.bash
    def evaluate():
        return "vacate exec -- echo evaluating"

    train(preprocess()) >> evaluate()


nightly()
