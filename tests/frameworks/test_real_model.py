"""A real model from Hugging Face, on the CPU."""

import subprocess
import sys

import torch

import vacate
from support import ROOT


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
