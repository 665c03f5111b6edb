"""Run Beam's own tests, from the installed package, with the twins swapped in. Prints JSON: beams_own.py MODULE"""

import importlib
import inspect
import json
import re
import sys
import types
import unittest

import apache_beam as beam
from apache_beam.runners.direct import direct_runner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import vacate.beam

used = []


class Swapped(types.ModuleType):
    def __getattr__(self, name):
        if name not in ("ParDo", "Map", "FlatMap"):
            return getattr(beam, name)
        used.append(name)
        return getattr(vacate.beam, f"Isolated{name}")

    def __reduce__(self):
        return importlib.import_module, ("apache_beam",)


def without_a_download(_, pipeline, options):
    streams = any(
        one.spec.urn.endswith("teststream:v1") for one in pipeline.to_runner_api().components.transforms.values()
    )
    return (direct_runner.BundleBasedDirectRunner if streams else FnApiRunner)().run_pipeline(pipeline, options)


def cases(suite):
    for one in suite:
        yield from cases(one) if isinstance(one, unittest.TestSuite) else [one]


def may_use_a_twin(case):
    """Beam has many tests of other transforms, which take time and would say nothing."""
    return re.search(r"ParDo|Map|side_input", inspect.getsource(getattr(case, case._testMethodName)))


def main(name):
    direct_runner.SwitchingDirectRunner.run_pipeline = without_a_download
    module = importlib.import_module(f"apache_beam.transforms.{name}")
    module.beam, found = Swapped("apache_beam"), {}
    for case in filter(may_use_a_twin, cases(unittest.defaultTestLoader.loadTestsFromModule(module))):
        used.clear()
        case.run(result := unittest.TestResult())
        if used and not result.skipped:
            found[case.id().removeprefix(f"{module.__name__}.")] = "".join(
                text for _, text in result.errors + result.failures
            )
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv.pop())
