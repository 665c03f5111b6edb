"""The twins pass Beam's own tests of ParDo, Map and FlatMap, but for the differences that docs/beam.md lists."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

DIFFERENCES = {
    "ptransform_test": {"test_default_labels", "test_pipeline_checking_gbk_insufficient_type_information"},
    "sideinputs_test": {"test_side_input_with_sdf"},
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("module", "least"), [("ptransform_test", 110), ("sideinputs_test", 20)])
def test_beams_own_tests_pass_with_the_twins(module, least):
    command = [sys.executable, Path(__file__).with_name("beams_own.py"), module]
    found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
    failures = {name.partition(".")[2]: text for name, text in found.items() if text}
    assert failures.keys() == DIFFERENCES[module] and len(found) >= least, failures
