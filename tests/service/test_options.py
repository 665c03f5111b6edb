"""Options are checked where they are given, and a report says only what is known."""

import dataclasses
import json
import pickle
from pathlib import Path

import pytest

import vacate
from simgpu import GiB, MiB
from support import hold
from vacate._options import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 512 * MiB), ("4 GB", 4 * 10**9), ("1.5gib", 3 * GiB // 2), ("50%", 5 * GiB), (2 * GiB, 2 * GiB)],
)
def test_sizes_are_read_as_written(text, size):
    assert parse_size("gpu_memory", text).of(10 * GiB) == size


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"gpu_memory": 4}, "bare number means bytes"),
        ({"gpu_memory": "4G"}, "write it like"),
        ({"gpu_memory": "150%"}, "at most 100%"),
        ({"host_memory": True}, "must be a size"),
        ({"gpu_memroy": "1GiB"}, "did you mean 'gpu_memory'"),
        ({"gpus": -1}, "0 or more"),
        ({"gpus": 0, "require_gpu": True}, "contradicts"),
        ({"timeout": 0}, "use None"),
        ({"timeout": float("nan")}, "seconds"),
        ({"retries": 1.5}, "whole number"),
        ({"on_unreleased": "ignore"}, "'raise' or 'warn'"),
        ({"env": {"A": 1}}, "use str"),
        ({"preload": "torch"}, r"write \['torch'\]"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_at_once_with_the_remedy(options, advice):
    for give in (lambda: vacate.stage(**options), lambda: vacate.stage(print).options(**options)):
        with pytest.raises((TypeError, ValueError), match=advice):
            give()


def test_options_makes_a_copy_and_bind_checks_the_arguments():
    original = vacate.stage(lambda x: x, name="first")
    assert original.options(name="second").with_report(1).report.stage == "second"
    assert original.with_report(1).report.stage == "first"
    with pytest.raises(TypeError, match="cannot bind stage 'first'"):
        original.bind()


def test_a_report_is_frozen_and_gives_versioned_json(gpu):
    report = vacate.stage(hold).with_report("1GiB").report
    stored = json.loads(json.dumps(report.to_dict()))
    assert (stored["format"], stored["status"], stored["verdict"], stored["error"]) == (
        1,
        "succeeded",
        "released",
        None,
    )
    assert list(stored["seconds"]) == ["queued", "start", "run", "teardown", "release"]
    assert pickle.loads(pickle.dumps(report)) == report
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.verdict = "held"


def test_a_direct_call_leaves_only_the_files_that_it_asked_to_keep():
    vacate.stage(lambda: bytes(10**6))()
    assert not list(Path().iterdir())
    result = vacate.stage(lambda: (vacate.output_dir() / "a").write_text("kept")).with_report()
    assert (result.report.output_dir / "a").read_text() == "kept"
    with pytest.raises(RuntimeError, match="only inside a stage"):
        vacate.output_dir()
