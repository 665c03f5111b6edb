"""After a verdict that is not clear, a user can go on, and never has to say so twice."""

import json

import pytest

from support import cli, notes, write

JOB = """
    import support, vacate

    @vacate.stage(release_timeout=0)
    def work(item):
        support.note("runs")
        return support.hold("1GiB") and item

    pipeline = vacate.stage(str, gpus=0).bind({})
"""


def run(*flags):
    done = cli("run", "job.py", "--json", *flags, timeout=60)
    return done.returncode, [(report["status"], report["verdict"]) for report in json.loads(done.stdout)["reports"]]


@pytest.mark.parametrize("node", ["work.bind(1)", "work.map.bind([1])"])
def test_what_was_published_regardless_is_never_withheld_or_computed_again(gpu, node):
    gpu.set(leak_bytes="all")
    write("job.py", JOB.format(node))
    assert run() == run("--resume") == (3, [("withheld", "held"), ("skipped", None)])
    way_out = run("--resume", "--on-unreleased", "warn", "--release-timeout", "0")
    assert way_out == (0, [("reused", "held"), ("succeeded", "no_gpu")])
    for _ in range(2):
        assert run("--resume", "--release-timeout", "600") == (0, [("reused", "held"), ("reused", "no_gpu")])
    assert len(notes("runs")) == 1


def test_a_map_that_was_published_at_once_stays_so_when_it_gets_more_items(gpu):
    gpu.set(leak_bytes="all")
    write("job.py", JOB.format("work.map.bind([1])"))
    assert run("--on-unreleased", "warn")[0] == 0
    gpu.set(leak_bytes=0)
    write("job.py", JOB.format("work.map.bind([1, 2])"))
    assert (run("--resume")[0], len(notes("runs"))) == (0, 2)


@pytest.mark.parametrize(("flag", "value"), [("--on-unreleased", "maybe"), ("--release-timeout", "-1")])
def test_a_bad_value_is_refused_before_the_file_is_run(flag, value):
    done = cli("run", write("job.py", "open('ran', 'w')"), flag, value)
    assert (done.returncode, notes("ran")) == (2, []) and flag[2:].replace("-", "_") + " must be" in done.stderr
