"""A real model from Hugging Face, on the CPU."""

import re
import subprocess
import sys

import torch

import vacate
from support import ROOT, python


def test_the_example_embeds_pythons_reference_and_finds_answers_in_it(gpu):
    command = [sys.executable, ROOT / "docs/examples/embed.py", "How do I catch an error?", "What is a decorator?"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    summary, error, decorator = (part.splitlines()[-1] for part in done.stdout.split("\n\n"))
    assert summary.endswith("in 40 shards; the verdict is released.")
    assert "exception" in error.lower() and "decorator" in decorator.lower()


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
