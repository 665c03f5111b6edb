"""Dagster. Run it with `dagster job execute -f dagster_job.py`."""

import dagster
import steps

preprocess, train = dagster.op(steps.preprocess), dagster.op(steps.train)  # or @dagster.op above @vacate.stage


@dagster.job(config={"ops": {"preprocess": {"inputs": {"day": "monday"}}}})
def nightly():
    train(preprocess())
