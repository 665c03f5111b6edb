"""The pytest plugin, through pytester, on both sides of every limit."""

import json
import os
import re
import xml.etree.ElementTree as ET
from unittest import mock

import pytest

from simgpu import GiB
from support import CONTEXT

HEADER = """
import os, subprocess, sys, pytest, simgpu, support, vacate
from pytest import mark
from support import hold

def ram(mib):
    return len(b"x" * (mib << 20))
"""


@pytest.fixture
def suite(pytester):
    """Runs some tests, and gives each one's failure text by its name, None if it passed."""

    def run(code, *arguments, ini=""):
        pytester.makepyfile(test_suite=HEADER + re.sub(r"(?m)^        ", "", code))
        pytester.makeini(f"[pytest]\n{ini}")
        run.output = pytester.runpytest_subprocess("--junitxml=junit.xml", "-p", "no:hypothesispytest", *arguments)
        run.cases = {case.get("name"): case for case in ET.parse(pytester.path / "junit.xml").iter("testcase")}
        problems = {name: [*case.iter("failure"), *case.iter("error")] for name, case in run.cases.items()}
        return {name: found[0].text if found else None for name, found in problems.items()}

    run.baseline = pytester.path / "vacate-baseline.json"
    return run


def failing(results):
    return [name for name, text in results.items() if text]


def test_until_a_test_uses_it_the_plugin_loads_and_prints_nothing(suite, pytester):
    pytester.makepyfile(test_plain="""
        import sys
        def test_nothing(request):
            assert request.config.pluginmanager.has_plugin("vacate")
            assert not {"pynvml", "psutil", "numpy", "cloudpickle", "vacate_stages"} & set(sys.modules)
    """)  # fmt: skip
    result = pytester.runpytest_subprocess("-p", "no:hypothesispytest", "-p", "no:xdist")
    assert result.ret == 0 and "peak memory" not in result.stdout.str()


@pytest.mark.parametrize("knobs", [{}, {"hide_processes": 1}, {"pid_offset": 4_000_000}], ids=str)
def test_the_gpu_limit_bounds_the_body_its_children_and_the_fixture(gpu, suite, knobs):
    gpu.set(**knobs)
    results = suite("""
        pytestmark = mark.limit_gpu_memory("2GiB")
        def test_fixture_under(vacate_memory): assert vacate_memory(hold, "1.5GiB").report.verdict == "released"
        def test_fixture_over(vacate_memory): vacate_memory(vacate.stage(hold, gpu_memory="8GiB"), "2GiB")
        def test_body_under(): hold("1.5GiB")
        def test_body_over(): hold("2.5GiB")
        def test_not_blamed_for_earlier_tests(vacate_memory): vacate_memory(hold, "1.5GiB")
        def test_child_over():
            with support.Stranger() as child:
                child("allocate('3GiB')")
                vacate.stage(abs, gpus=0)(1)
    """)
    assert failing(results) == ["test_fixture_over", "test_body_over", "test_child_over"]
    assert results["test_fixture_over"].startswith("GPU memory limit 2 GiB exceeded: the peak was 2.29 GiB")
    properties = {one.get("name"): one.get("value") for one in suite.cases["test_fixture_under"].iter("property")}
    assert int(properties["vacate_gpu_peak_bytes"]) == 1.5 * GiB + CONTEXT and "vacate_host_peak_bytes" in properties
    suite.output.stdout.re_match_lines([r" +1\.79 GiB +\d+ \w+ +test_suite.py::test_fixture_under"])


def test_the_host_limit_sees_short_spikes_and_markers_override_the_ini(suite):
    results = suite(
        """
        def test_body_over(): ram(150)
        def test_body_under(): ram(60)
        def test_fixture_over(vacate_memory): vacate_memory(ram, 150)
        def test_fixture_under(vacate_memory): assert vacate_memory(ram, mib=60).value == 60 << 20
        def test_a_template_does_not_count(vacate_memory): vacate_memory(vacate.stage(abs, preload=["apache_beam"]), 1)
        @mark.limit_host_memory("200MiB")
        def test_raised(): ram(150)
        @mark.limit_host_memory(None)
        def test_lifted(): ram(300)
        @mark.limit_host_memory(4)
        def test_bad_marker(): pass
        def test_its_own_failure(): assert ram(150) == 0
        """,
        ini="vacate_limit_host_memory = 100MiB",
    )
    assert failing(results) == ["test_body_over", "test_fixture_over", "test_bad_marker", "test_its_own_failure"]
    assert re.match(r"Host memory limit 100 MiB exceeded: the peak was 1[45]\d MiB", results["test_body_over"])
    assert "write it like" in results["test_bad_marker"] and "assert" in results["test_its_own_failure"]


@pytest.mark.parametrize("leaky", [0, 6])
def test_of_ten_tests_with_one_leak_only_that_one_fails_whatever_a_neighbour_does(gpu, suite, stranger, leaky):
    churn = "__import__('threading').Thread(target=lambda: [(free(allocate('1GiB')), __import__('time').sleep(0.002))"
    stranger("2MiB")(churn + " for _ in range(10**9)]).start()")
    results = suite(
        f"""
        @mark.parametrize("number", range(10))
        def test_one(number):
            simgpu.free(simgpu.allocate("1GiB"))
            hold("100MiB" if number == {leaky} else "2MiB")
        @mark.no_gpu_leak(False)
        def test_excused(): hold("1GiB")
        """,
        ini="vacate_no_gpu_leak = true",
    )
    assert failing(results) == [f"test_one[{leaky}]"] and "left 100 MiB more" in results[f"test_one[{leaky}]"]


def test_a_held_stage_is_a_leak_and_a_failed_tests_traceback_holds_nothing(gpu, suite):
    results = suite("""
        pytestmark = mark.no_gpu_leak
        class Tensor:
            def __init__(self): self.address = simgpu.allocate("4GiB")
            def __del__(self): simgpu.free(self.address)
        @pytest.fixture
        def afterwards():
            yield
            assert simgpu.Ledger().used() == support.CONTEXT
        def test_fails(afterwards):
            tensor = Tensor()
            raise KeyError
        def test_held():
            simgpu.Ledger().set(leak_bytes="all")
            vacate.stage(hold, on_unreleased="warn", release_timeout=0)("1GiB")
        def test_next(): pass
    """)
    assert failing(results) == ["test_fails", "test_held"] and "stage 'hold' left 1.29 GiB" in results["test_held"]
    assert "errors" not in suite.output.parseoutcomes()


def test_a_small_limit_holds_neither_our_own_trial_nor_a_larger_declared_budget_against_a_test(gpu, suite):
    results = suite("""
        pytestmark = [mark.limit_gpu_memory("512MiB"), mark.no_gpu_leak]
        def test_linear(vacate_memory): vacate_memory.assert_linear(lambda n: hold(n << 20), 10)
        def test_declares_more(): vacate.run(vacate.stage(hold, gpu_memory="8GiB").bind("100MiB"))
        def test_first_context(): simgpu.free(simgpu.allocate("100MiB"))
    """)
    assert results == dict.fromkeys(["test_linear", "test_declares_more", "test_first_context"])


GPU_CHECKS = """
        @mark.limit_gpu_memory("2GiB")
        def test_limit(): os.environ.get("TAKE") and hold("1GiB")
        @mark.no_gpu_leak
        def test_leak(): pass
        def test_unmarked(): pass
"""


def test_with_no_gpu_the_check_is_reported_as_not_run_or_fails_on_request(suite):
    assert failing(suite(GPU_CHECKS)) == [] and suite.output.stdout.str().count("GPU check not run") == 2
    assert failing(suite(GPU_CHECKS, "--vacate-require-gpu")) == ["test_limit", "test_leak"]


@pytest.mark.parametrize("knobs", [{"memory_not_supported": 1, "hide_processes": 1}, {"no_permission": 1}], ids=str)
def test_a_gpu_check_never_passes_on_an_unknown_figure(gpu, suite, monkeypatch, knobs):
    gpu.set(**knobs)
    monkeypatch.setenv("TAKE", "1")
    results = suite(GPU_CHECKS)
    assert "the peak is unknown" in results["test_limit"] and failing(results) == ["test_limit", "test_leak"]


SIZED = """
        def work(gpu, host):
            return ram(host), gpu and hold(gpu << 20)
        @mark.parametrize("name", "ba")
        def test_job(vacate_memory, name): vacate_memory(work, {}, {})
"""


def test_baselines_are_written_only_on_request_and_compared_within_the_tolerance(machine, suite):
    machine()
    assert failing(suite(SIZED.format(1000, 100))) == [] and not suite.baseline.exists()
    suite(SIZED.format(1000, 100), "--vacate-update-baseline")
    text = suite.baseline.read_text()
    tests = json.loads(text)["machines"]["Simulated GPU"]
    assert list(tests) == sorted(tests) and tests["test_suite.py::test_job[a]"]["gpu_peak_mib"] == 1300

    assert failing(suite(SIZED.format(1120, 120))) == []
    failure = suite(SIZED.format(1140, 150))["test_job[a]"]
    assert failure.startswith("GPU memory baseline 1.27 GiB exceeded: the peak was 1.41 GiB")
    assert "\nHost memory baseline" in failure and "--vacate-update-baseline" in failure
    machine(gpus=0)
    assert failing(suite(SIZED.format(0, 300))) == [] and "no baseline for CPU" in suite.output.stdout.str()
    assert suite.baseline.read_text() == text


@pytest.mark.parametrize(
    ("content", "complaint"), [("<<<<<<< HEAD", "not a sound baseline"), ('{"format": 9}', "has format 9")]
)
def test_a_damaged_or_newer_baseline_is_refused_and_kept(suite, content, complaint):
    suite.baseline.write_text(content)
    assert complaint in suite(SIZED.format(0, 1), "--vacate-update-baseline")["test_job[a]"]
    assert suite.baseline.read_text() == content


def test_growth_checks_tell_flat_linear_and_quadratic_apart(gpu, suite):
    results = suite("""
        def test_flat(vacate_memory): vacate_memory.assert_flat(lambda n: [ram(5) for _ in range(n)], 10)
        def test_not_flat(vacate_memory): vacate_memory.assert_flat(ram, 10)
        def test_linear(vacate_memory): vacate_memory.assert_linear(lambda n: ram(n) + hold(n << 20), 20)
        def test_quadratic(vacate_memory): vacate_memory.assert_linear(lambda n: hold(n * n << 20), 4)
    """)
    assert failing(results) == ["test_not_flat", "test_quadratic"]
    assert "GPU memory should grow at most linearly" in results["test_quadratic"]


def test_a_leak_does_not_hide_below_an_earlier_peak(gpu, suite):
    results = suite("""
        def job(n, take, free, leaks):
            free(take(600 << 20))
            train(n, take, free, leaks)
        def train(n, take, free, leaks):
            kept = []
            for _ in range(n):
                batch = take(50 << 20)
                kept.append(take(8 << 20) if leaks else 0)
                free(batch)
        WAYS = {"ram": (lambda size: b"x" * size, len), "gpu": (simgpu.allocate, simgpu.free)}
        @mark.parametrize("leaks", [False, True])
        @mark.parametrize("way", WAYS)
        def test(vacate_memory, way, leaks): vacate_memory.assert_flat(lambda n: job(n, *WAYS[way], leaks), 3)
    """)
    assert failing(results) == ["test[ram-True]", "test[gpu-True]"]
    assert re.search(r"Host memory should stay flat.* when train \(.*\) returned", results["test[ram-True]"])


def test_a_failing_check_names_the_largest_lines(gpu, suite):
    code = """
        def work():
            table = b"x" * (int(os.environ.get("MIB", 1)) << 20)
        def test_baseline(vacate_memory): vacate_memory(work)
        @mark.limit_host_memory("100MiB")
        def test_limit(vacate_memory): vacate_memory(work)
        @mark.limit_host_memory("100MiB")
        def test_body(): work()
    """
    assert not failing(suite(code, "--vacate-update-baseline"))
    with mock.patch.dict(os.environ, MIB="200"):
        results = suite(code)
    for name in ("test_baseline", "test_limit"):
        assert re.search(r"took the most memory.\n.*\n +0 B +20\d MiB  test_suite.py:9 in work", results[name])
    assert "through the vacate_memory fixture" in results["test_body"]


def test_a_pool_that_tensorflow_has_from_an_earlier_test_hides_neither_a_peak_nor_a_leak(gpu, suite):
    results = suite("""
        import tensorflow as tf
        kept = []
        def test_makes_the_pool(): tf.zeros(10)
        @mark.limit_gpu_memory("1GiB")
        def test_over(): tf.zeros(1 << 29)
        @mark.limit_gpu_memory("1GiB")
        @mark.no_gpu_leak
        def test_under(): tf.zeros(1 << 27)
        @mark.no_gpu_leak
        def test_leaks(): kept.append(tf.zeros(1 << 26))
    """)
    assert failing(results) == ["test_over", "test_leaks"]
    assert "the peak was 2 GiB" in results["test_over"] and "left 256 MiB more" in results["test_leaks"]


@pytest.mark.parametrize("knobs", [{}, {"hide_processes": 1}], ids=str)
def test_under_xdist_tests_queue_by_their_declared_memory_and_baselines_merge(gpu, suite, knobs):
    gpu.set(**knobs)
    suite.baseline.write_text('{"format": 1, "machines": {"Other GPU": {"old": {"gpu_peak_mib": 1}}}}')
    code = """
        @mark.limit_gpu_memory("10GiB")
        @mark.parametrize("number", range(6))
        def test_large(vacate_memory, number):
            simgpu.free(simgpu.allocate("9GiB"))
            vacate_memory(hold, "9GiB")
    """
    assert failing(suite(code, "-n", "2", "--vacate-update-baseline")) == [] and not gpu.events("oom")
    assert {name: len(tests) for name, tests in json.loads(suite.baseline.read_text())["machines"].items()} == {
        "Other GPU": 1,
        "Simulated GPU": 6,
    }
