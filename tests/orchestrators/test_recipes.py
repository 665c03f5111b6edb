"""The sweep and the web service of docs/examples, with their models given GPU memory."""

import contextlib
import json

import optuna
import pytest

import vacate
from simgpu import GiB
from support import CONTEXT, ROOT, cli, free_port, get, hold, in_background, leases, wait_for, write

EXAMPLES = ROOT / "docs/examples"


def test_the_sweep_outlives_trials_that_run_out_of_memory_and_prunes(gpu, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import sweep

    class Hungry(sweep.Trainer):
        def __init__(self, width, rate):
            super().__init__(width, rate)
            hold(width * GiB // 3)

    monkeypatch.setattr(sweep, "Trainer", Hungry)
    trials = sweep.main().trials
    assert {one.state.name for one in trials} == {"COMPLETE", "PRUNED", "FAIL"} and gpu.used() == 0
    assert all((one.state.name == "FAIL") == (one.params["width"] == 32) for one in trials)


def test_a_trial_that_cannot_reach_its_study_from_a_stage_is_refused():
    with pytest.raises(vacate.StageError, match=r"argument trial .* Ask the trial for its values outside the stage"):
        optuna.create_study().optimize(vacate.stage(lambda trial: trial.suggest_float("x", 0, 1)), n_trials=1)


@pytest.mark.timeout(120)
def test_the_web_services_model_gives_way_to_a_nightly_job(gpu, gate, service, tmp_path):
    loading = "import support; support.note('loads', support.hold('3GiB')); return len"
    write("web_service.py", (EXAMPLES / "web_service.py").read_text().replace("return len", loading))
    service("uvicorn", "web_service:app", "--host", "127.0.0.1", "--port", port := free_port())

    def predict():
        with contextlib.suppress(OSError):
            return json.loads(get(f"http://127.0.0.1:{port}/predict?text=abc")[1])

    assert wait_for(predict) == predict() == {"prediction": 3} and gpu.used() == 3 * GiB + CONTEXT
    nightly = f"import support; support.hold('14GiB', support.Gate({str(tmp_path)!r}))"
    job = in_background(cli, "exec", "--", "python", "-c", nightly)
    gate.news()
    request = in_background(predict)
    wait_for(lambda: ("predict", "waiting") in leases())
    gate.open()
    assert (job.result().returncode, request.result(), gpu.events("oom")) == (0, {"prediction": 3}, [])
    with open("loads") as loads:
        assert len(loads.readlines()) == 2
