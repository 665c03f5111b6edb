"""What tests/parity cannot compare, since the plain call has no such thing."""

import os

import optuna
import pytest

import vacate
from support import python, write


def test_a_trial_of_a_study_in_memory_is_refused_with_the_remedy():
    with pytest.raises(vacate.StageError, match=r"argument trial .* its parameters would be lost.*sqlite"):
        optuna.create_study().optimize(vacate.stage(lambda trial: trial.suggest_float("x", 0, 1)), n_trials=1)


def test_a_script_that_seeds_torch_repeats_itself_and_no_call_repeats_another():
    script = """
        import torch, vacate
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1)
        draw = vacate.stage(lambda _=0: f"{torch.rand(1).item()} {torch.rand(1, generator=generator).item()}")
        print(draw(), draw(), *draw.map(range(3), concurrency={}), draw())
    """
    first, second = (python(script.replace("{}", count)).split() for count in "12")
    assert first == second and len(set(first)) == 12


def test_asking_for_settings_starts_no_device():
    script = """
        import jax, torch, vacate
        torch.set_default_device("cuda")
        print(vacate.stage(lambda: 1)(), torch.cuda.is_initialized(), bool(jax._src.xla_bridge._backends))
    """
    assert python(script) == "1 False False\n"


def test_libraries_that_were_only_imported_leave_the_resume_key_alone():
    script = """
        import decimal, gin, jax, keras, lightning, mlflow, numpy, pandas, sklearn, torch, wandb, absl.flags
        from vacate_stages.inheritance import settings
        print(len(found := settings.current()), settings.for_resume_key(found, ["FLAGS"]))
    """
    assert python(script, env=os.environ | {"KERAS_BACKEND": "jax"}) == "11 {}\n"


def test_both_of_pytorchs_ways_to_choose_tf32_arrive_from_a_modules_top_level_and_from_the_caller():
    changes = [
        "pass",
        "backends.cudnn.allow_tf32 = False; backends.cuda.matmul.allow_tf32 = True",
        "backends.cudnn.conv.fp32_precision = 'ieee'; backends.cuda.matmul.fp32_precision = 'tf32'",
        "backends.cudnn.conv.fp32_precision = 'tf32'; torch.set_float32_matmul_precision('medium')",
        "backends.cudnn.fp32_precision = backends.cudnn.rnn.fp32_precision = 'ieee'",
    ]
    write("changes.py", f"import os\nAT_TOP, LATER = ({changes}[int(one)] for one in os.environ['CHOICE'])")
    write(
        "work.py",
        """
        import changes, torch
        from torch import backends
        exec(changes.AT_TOP)

        def switches():
            parts = backends.cuda.matmul, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn
            found = [part.fp32_precision for part in parts]
            for older in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
                try:
                    found.append(older())
                except RuntimeError:
                    found.append("refused")
            return found
        """,
    )
    script = """
        import changes, vacate, work
        exec(changes.LATER, vars(work))
        assert vacate.stage(work.switches)() == work.switches(), (vacate.stage(work.switches)(), work.switches())
    """
    for choice in ("01", "02", "20", "13", "40"):
        python(script, env=os.environ | {"CHOICE": choice})


def test_pytorchs_older_switches_are_not_read_unless_they_may_have_been_set(monkeypatch):
    """PyTorch 2.9 warns when they are."""
    import torch

    from vacate_stages.inheritance import settings

    read = []
    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: read.append("matmul"))
    monkeypatch.setattr(type(torch.backends.cudnn), "allow_tf32", property(read.append))
    assert settings.current()["torch"]["matmul_precision"] == "highest" and not read


@pytest.mark.parametrize(
    "change", ["work.MODEL.load_state_dict(work.MODEL.state_dict())", "work.MODEL = work.torch.nn.Linear(1, 2)"]
)
def test_a_modules_model_that_the_caller_has_changed_is_refused_by_name(change):
    write("work.py", "import torch\nMODEL = torch.nn.Linear(1, 1)\npredict = lambda: len(MODEL(torch.ones(1)))")
    printed = python(f"""
        import vacate, work
        print(work.predict(), vacate.stage(work.predict)())
        {change}
        try:
            vacate.stage(work.predict)()
        except vacate.StageError as error:
            print(error)
    """)
    assert printed.startswith("1 1\n") and "cannot be given work.MODEL as it is in the caller" in printed


def test_equal_tensors_and_models_are_reused_in_another_process():
    script = """
        import os, torch, vacate
        torch.manual_seed(int(os.environ["SEED"]))
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        tensors = torch.rand(4, 4)[:, 1], torch.rand(()).bfloat16(), torch.rand(2, 2).to_sparse()
        nodes = [vacate.stage(type).bind(one) for one in (model, model.state_dict(), *tensors)]
        print({str(report.status) for report in vacate.run(nodes, resume=True).reports})
    """
    printed = [python(script, env=os.environ | {"SEED": seed}).strip() for seed in "112"]
    assert printed == ["{'succeeded'}", "{'reused'}", "{'succeeded'}"]


def test_a_modules_model_is_in_the_callers_mode():
    write("work.py", "import torch\nMODEL = torch.nn.Sequential(torch.nn.Dropout())\nmode = lambda: MODEL[0].training")
    assert python("import vacate, work; work.MODEL.eval(); print(vacate.stage(work.mode)())") == "False\n"


def test_training_runs_in_a_graph_and_is_reused():
    script = """
        import vacate
        @vacate.stage
        def train():
            import torch
            model = torch.compile(torch.nn.Linear(1, 1), backend="eager")
            optimizer = torch.optim.Adam(model.parameters())
            for batch in torch.utils.data.DataLoader(torch.ones(2, 1), num_workers=1):
                model(batch).sum().backward()
                optimizer.step()
            torch.save(model.state_dict(), "model.pt")
        print(vacate.run(train.bind(), resume=True).report.status)
    """
    assert [python(script), python(script)] == ["succeeded\n", "reused\n"]
