"""A real model from Hugging Face, on the CPU."""

import json
import re
import subprocess
import sys
from pathlib import Path

import torch

import vacate
from support import ROOT, cli, python


def test_the_example_embeds_pythons_reference_and_finds_answers_in_it(gpu):
    command = [sys.executable, ROOT / "docs/examples/embed.py", "How do I catch an error?", "What is a decorator?"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    summary, error, decorator = (part.splitlines()[-1] for part in done.stdout.split("\n\n"))
    assert summary.endswith("in 40 shards; the verdict is released.")
    assert "exception" in error.lower() and "decorator" in decorator.lower()


def test_a_real_server_labels_and_two_ranks_learn_from_that_and_then_all_is_reused(gpu, monkeypatch):
    from transformers import pipeline

    def run():
        done = cli("run", ROOT / "docs/examples/label_and_tune.py", "--resume", "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["reports"]

    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    reports = run()
    assert [one["verdict"] for one in reports] == ["no_gpu", "released", "released"]
    classify = pipeline("text-classification", str(Path(reports[-1]["output_dir"], "model")))
    assert [one["label"] for one in classify(["The room was awful.", "The room was excellent."])] == [
        "LABEL_0",
        "LABEL_1",
    ]
    assert [one["status"] for one in run()] == ["reused"] * 3


def test_the_slow_part_of_transformers_is_imported_before_a_stage_starts():
    def is_there():
        found = "transformers.modeling_utils" in sys.modules
        from transformers import AutoModel

        return found and bool(AutoModel)

    assert vacate.stage(is_there)()


def test_what_a_stage_sets_before_it_imports_transformers_has_its_effect(tmp_path):
    (tmp_path / "settings").write_text(f"HF_HOME={tmp_path}/from-a-file")

    def by_a_variable():
        import os

        os.environ["HF_HOME"] = f"{tmp_path}/from-the-code"
        from transformers.utils import hub

        return hub.constants.HF_HOME

    def by_a_file():
        from dotenv import load_dotenv

        load_dotenv(tmp_path / "settings", override=True)
        from transformers.utils import hub

        return hub.constants.HF_HOME

    assert vacate.stage(by_a_variable)() == f"{tmp_path}/from-the-code"
    assert vacate.stage(by_a_file)() == f"{tmp_path}/from-a-file"


def test_a_session_serves_every_batch_of_a_dataset_from_one_worker():
    import os

    import datasets

    class Model:
        def label(self, texts):
            return {"worker": [os.getpid()] * len(texts)}

    rows = datasets.Dataset.from_dict({"text": list("abcde")})
    with vacate.stage(Model).session() as model:
        rows = rows.map(model.label, batched=True, batch_size=2, input_columns="text", new_fingerprint="first")
    assert len({*rows["worker"], os.getpid()}) == 2


def test_a_module_stays_in_a_session_and_its_tensors_come_back():
    def make():
        torch.manual_seed(0)
        return torch.nn.Linear(2, 1).requires_grad_(False)

    rows = torch.ones(3, 2)
    with vacate.stage(make).session() as model:
        assert torch.equal(model(rows), make()(rows)) and torch.equal(model.state_dict()["bias"], make().bias)
    assert [one.tolist() for one in vacate.stage(torch.neg).map(rows)] == [[-1, -1]] * 3


def test_the_tutorial_runs_and_its_graph_is_then_reused(gpu):
    code = "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text()))
    first = python(code).splitlines()
    assert first[0].startswith("(1, 384) released") and "decorator" in first[3].partition("?")[2].lower()
    assert first[-1] == "[('embed', 'succeeded'), ('train', 'succeeded')] (8, 384)"
    graph_alone = re.sub(r"(?m)^(result|vectors|print\((result|len)|for question|    print\(question).*", "", code)
    changed = python(graph_alone.replace("KMeans(8", "KMeans(9"))
    assert changed == "[('embed', 'reused'), ('train', 'succeeded')] (9, 384)\n"
