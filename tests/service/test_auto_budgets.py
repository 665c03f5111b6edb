"""gpu_memory="auto": measure once, then share; run again with more rather than fail; never creep."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import simgpu
import vacate
from simgpu import GiB, MiB
from support import CONTEXT, Gate, cli, hold, in_background, lease_text, leases, note, notes, python, wait_for, write
from vacate._core.admission import learned_budgets
from vacate._store import peaks
from vacate_stages.limits import caps


def take(size, gate=None):
    note("runs", size)
    return hold(size, gate)


auto = vacate.stage(take, gpu_memory="auto")


def budget(stage, *args):
    return stage.with_report(*args).report.gpu_budget_bytes


def margin(size):
    return learned_budgets.with_margin(simgpu.parse_size(size) + CONTEXT)


def files():
    return sorted(peaks.folder().glob("*.json"))


def test_the_first_run_has_the_device_to_itself_and_later_ones_share_it(gpu, tmp_path):
    first, second, third = (Gate(tmp_path, name) for name in "abc")
    runs = [in_background(auto.with_report, "3GiB", first)]
    first.news()
    runs += [in_background(auto.with_report, "3GiB", gate) for gate in (second, third)]
    wait_for(lambda: leases().count(("take", "waiting")) == 2)
    first.open()
    assert second.news() != third.news()  # both run at once
    second.open(), third.open()
    reports = [run.result().report for run in runs]
    assert [one.gpu_budget_bytes for one in reports] == [None, 3888 * MiB, 3888 * MiB]  # 3,372 MiB and 15%
    assert all(one.gpu_budget_auto and one.verdict == "released" for one in reports)


def meet(size, others):
    """Holds its memory until that many have come, unless it is the one that measures."""
    simgpu.allocate(size)
    if caps.CAPS in os.environ:
        note("met", os.getpid())
        wait_for(lambda: len(set(notes("met"))) >= others)
    return os.getpid()


def test_a_graph_packs_within_its_first_run(gpu):
    stage = vacate.stage(meet, gpu_memory="auto")
    reports = vacate.run([stage.bind("3GiB", 4) for _ in range(5)], max_workers=5).reports
    assert [one.gpu_budget_bytes for one in reports] == [None, *[margin("3GiB")] * 4]


def test_a_map_packs_within_its_first_run(gpu, tmp_path):
    def item(_):
        wait_for(lambda: "waiting" in lease_text(tmp_path) or caps.CAPS in os.environ)
        return meet("1GiB", 3)

    result = vacate.stage(item, gpu_memory="auto").map.with_report(range(4), concurrency=3)
    assert len(set(result.value)) == 4
    assert [one.gpu_budget_bytes for one in result.reports] == [None, *[margin("1GiB")] * 3]


def test_a_map_with_one_worker_loads_once(gpu):
    assert len(set(auto.map(["256MiB"] * 3))) == 1


def test_a_stage_that_passes_its_learned_budget_runs_again_after_the_verdict(gpu):
    auto("1GiB")
    gpu.set(release_lag_ms=200)
    events = []
    report = vacate.run(auto.bind("6GiB"), on_event=events.append).report
    assert (report.status, report.gpu_budgets_outgrown) == ("succeeded", (margin("1GiB"),))
    assert (report.gpu_peak_bytes, report.gpu_budget_bytes) == (6 * GiB + CONTEXT, margin("6GiB"))
    kinds = [event.kind for event in events if event.kind not in ("waiting", "progress")]
    assert kinds == ["queued", "started", "exited", "verified"] * 2 + ["published"]
    assert any("passed its learned budget of 1.55 GiB" in event.message for event in events)
    assert auto.with_report("6GiB").report.gpu_budgets_outgrown == ()
    assert notes("runs") == ["1GiB", "6GiB", "6GiB", "6GiB"]


def like_a_framework(size):
    """It refuses what is above its cap, and so is never seen to hold it."""
    note("runs", size)
    if any(simgpu.parse_size(size) > cap.pool for cap in caps.measured().values()):
        raise KeyError("no batch") from RuntimeError("CUDA out of memory. Tried to allocate")
    simgpu.allocate(size)


def test_it_doubles_and_then_takes_the_whole_device_without_using_up_retries(gpu):
    def work(size):
        like_a_framework(size)
        if len(notes("runs")) == 4:
            os._exit(1)

    stage = vacate.stage(work, gpu_memory="auto", retries=1)
    stage("1GiB")
    report = stage.with_report("12GiB").report
    assert report.gpu_budgets_outgrown == (margin("1GiB"), 2 * margin("1GiB")) and report.gpu_budget_bytes is None
    assert len(notes("runs")) == 5 and budget(stage, "12GiB") == margin("12GiB")


def test_only_what_cannot_fit_at_all_raises_and_it_teaches_nothing(gpu):
    auto("1GiB")
    with pytest.raises(vacate.MemoryLimitError, match="CUDA_ERROR_OUT_OF_MEMORY") as raised:
        auto("20GiB")
    assert raised.value.report.gpu_budget_bytes is None and len(notes("runs")) == 4
    assert budget(auto, "1GiB") == margin("1GiB")


def test_one_that_finds_the_device_full_of_siblings_waits_for_more(gpu, gate):
    auto("1GiB")
    sibling = in_background(vacate.stage(hold, gpu_memory="12GiB"), "11GiB", gate)
    gate.news()
    large = in_background(auto, "10GiB")
    wait_for(lambda: ("take", "waiting") in leases() and len(notes("runs")) == 3)
    gate.open()
    assert large.result() != sibling.result()


def test_memory_that_stays_ends_the_tries(gpu):
    auto("1GiB")
    gpu.set(leak_bytes=512 * MiB)
    with pytest.raises(vacate.MemoryLimitError) as raised:
        auto.options(release_timeout=0.2)("6GiB")
    assert raised.value.report.verdict == "held" and notes("runs") == ["1GiB", "6GiB"]


@pytest.mark.parametrize("fault", ["1 / 0", "os._exit(1)", "bytearray(b'x') * (400 << 20) and hold('1MiB', Gate('.'))"])
def test_other_failures_run_once_and_teach_nothing(gpu, fault):
    stage = vacate.stage(
        lambda size, code: (take(size), eval(code, {"os": os, "hold": hold, "Gate": Gate})),
        gpu_memory="auto",
        host_memory="200MiB",
    )
    stage("2GiB", "0")
    before = files()[0].read_text()
    with pytest.raises((ZeroDivisionError, vacate.VacateError)):
        stage("1GiB", fault)
    assert len(notes("runs")) == 2 and files()[0].read_text() == before


def test_an_allocator_that_fills_its_cap_does_not_raise_the_budget(gpu):
    def greedy():
        simgpu.allocate(min((cap.budget - CONTEXT for cap in caps.measured().values()), default=2 * GiB))

    stage = vacate.stage(greedy, gpu_memory="auto")
    assert [budget(stage) for _ in range(25)] == [None, *[margin("2GiB")] * 24]


def test_a_budget_comes_down_after_ten_smaller_runs(gpu):
    auto("8GiB")
    assert [budget(auto, "1GiB") for _ in range(11)] == [*[margin("8GiB")] * 10, margin("1GiB")]


def test_an_unknown_peak_teaches_nothing(machine):
    machine(hide_processes=1, memory_not_supported=1)
    stage = auto.options(on_unreleased="warn", release_timeout=0)
    with pytest.warns(RuntimeWarning):
        assert [stage.with_report("1GiB").report.gpu_peak_bytes for _ in range(2)] == [None, None]
    assert not files()


def test_with_no_gpu_it_just_runs():
    report = vacate.stage(abs, gpu_memory=" Auto").with_report(-1).report
    assert (report.verdict, report.gpu_budget_bytes, files()) == ("no_gpu", None, [])


def test_a_margin_that_does_not_fit_beside_a_stranger_gives_way_to_the_whole_device(gpu, stranger):
    auto("13GiB")
    stranger("1GiB")
    assert budget(auto, "13GiB") is None


def test_an_item_that_needs_more_gets_it_and_the_others_are_not_run_again(gpu):
    def item(size):
        simgpu.free(simgpu.allocate("1MiB"))
        like_a_framework(size)
        return size

    stage, sizes = vacate.stage(item, gpu_memory="auto"), ["64MiB", "10GiB", "65MiB", "66MiB"]
    stage("1GiB")
    assert stage.map(sizes, concurrency=2) == sizes
    assert [notes("runs").count(size) for size in sizes] == [1, 3, 1, 1]
    failed = stage.map(["20GiB", "1GiB"], return_exceptions=True)
    assert isinstance(failed[0], vacate.MemoryLimitError) and failed[1] == "1GiB"


def test_a_warm_worker_learns_as_it_ends_and_is_replaced_when_it_needs_more(gpu):
    warm = auto.options(keep_warm=60)
    assert budget(warm, "1GiB") is None
    vacate.release()
    assert budget(warm, "1GiB") == margin("1GiB")
    report = warm.with_report("4GiB").report
    assert report.verdict == "warm" and report.gpu_budgets_outgrown == (margin("1GiB"),)


def test_a_session_grows_in_place_while_there_is_room(gpu, gate):
    stage = vacate.stage(lambda: hold, gpu_memory="auto")
    with stage.session() as call:
        call("1GiB")
    with (session := stage.session()) as call:
        assert call("1GiB") == call("3GiB")
    assert session.report.gpu_budgets_outgrown and session.report.gpu_budget_bytes == margin("4GiB")
    sibling = in_background(vacate.stage(hold, gpu_memory="10GiB"), "1GiB", gate)
    gate.news()
    with pytest.raises(vacate.MemoryLimitError, match="Start it again"), stage.session() as call:
        call("7GiB")
    gate.open()
    sibling.result()
    with (session := stage.session()) as call:
        call("7GiB")
    assert not session.report.gpu_budgets_outgrown


@pytest.mark.parametrize("inner", [None, "6GiB"])
def test_a_stage_inside_it_gets_the_room_that_it_asks_for(gpu, inner):
    outer = vacate.stage(lambda size: vacate.stage(like_a_framework, gpu_memory=inner)(size), gpu_memory="auto")
    for size in ("1GiB", "1GiB", "5GiB"):
        assert outer.with_report(size).report.status == "succeeded"


CHILD = """
    import os, sys, simgpu
    size = simgpu.parse_size(open("size").read())
    print("running", flush=True)
    if (cap := os.environ.get("VACATE_GPU_CAPS")) and size > int(cap.split(":")[1]):
        sys.exit(7) if os.path.exists("mute") else exec("raise RuntimeError('CUDA out of memory')")
    simgpu.allocate(size)
    __import__("time").sleep(0.4)  # for the monitor to see it
"""


def test_a_command_learns_and_is_run_again_when_it_dies_of_its_budget(gpu):
    def runs(size):
        write("size", size)
        done = cli("exec", "--gpu-memory", "auto", "--", sys.executable, write("child.py", CHILD))
        return done.returncode, done.stdout.count("running")

    assert [runs(size) for size in ("1GiB", "1GiB", "2GiB", "2GiB")] == [(0, 1), (0, 1), (0, 2), (0, 1)]
    write("mute", "")
    assert [runs("8GiB"), runs("8GiB")] == [(7, 1), (0, 1)]  # it did not say why it failed, so it is measured again


def test_a_command_that_fails_teaches_nothing(gpu):
    assert cli("exec", "--gpu-memory", "auto", "--", "false").returncode == 1 and not files()


def test_a_child_that_dies_of_the_budget_counts(gpu):
    stage = vacate.stage(lambda: subprocess.run([sys.executable, "child.py"], check=True).returncode, gpu_memory="auto")
    write("child.py", CHILD)
    for size in ("1GiB", "5GiB"):
        write("size", size)
        assert stage() == 0


SCRIPT = """
    import simgpu, vacate
    {before}
    def helper(size): {helper}
    @vacate.stage(gpu_memory="auto", {options})
    def work(size, function=None):
        if size in {{"a", "b", "c"}}: return
        helper(size)
    print(work.with_report({arguments}).report.gpu_budget_bytes)
"""
USUAL = {"before": "", "helper": "simgpu.allocate(size)", "options": "", "arguments": "'1GiB'"}


@pytest.mark.parametrize(
    ("change", "known"),
    [
        (
            {"before": "# a comment\n\n    unrelated = 1", "arguments": "'512MiB'", "options": "name='b', retries=1"},
            True,
        ),
        ({"helper": "simgpu.allocate(size, 0)"}, False),
        ({"options": "version='2'"}, False),
        ({"arguments": "'1GiB', lambda: 0"}, False),
    ],
)
def test_it_is_kept_for_the_code_and_found_by_another_process(gpu, change, known):
    assert python(SCRIPT.format(**USUAL)) == "None\n"
    assert python(SCRIPT.format(**USUAL | change)) == f"{margin('1GiB') if known else None}\n"


def test_closures_over_different_data_are_one_stage(gpu):
    def shard(size):
        return vacate.stage(lambda: hold(size), gpu_memory="auto")

    assert [budget(shard(size)) for size in ("1GiB", "512MiB")] == [None, margin("1GiB")]


def test_each_gpu_model_learns_for_itself(machine):
    for settings, expected in (({}, None), ({"memory": "24GiB"}, None), ({}, margin("1GiB"))):
        machine(**settings)
        assert budget(auto, "1GiB") == expected


@pytest.mark.parametrize("text", ["", "\0\xff{", "[]", '{"format": 1}', "-5", "1e400", "99999999999999999"])
def test_a_damaged_file_costs_one_measuring_run(gpu, text):
    auto("1GiB")
    if text[:1] in tuple("-19"):
        text = f'{{"format": 1, "stage": "", "gpu": "", "peaks": [{text}]}}'
    files()[0].write_text(text)
    assert [budget(auto, "1GiB") for _ in range(2)] == [None, margin("1GiB")]


def test_a_later_releases_file_is_left_alone(gpu):
    auto("1GiB")
    files()[0].write_text('{"format": 2}')
    assert [budget(auto, "1GiB") for _ in range(2)] == [None, margin("1GiB")]
    assert files()[0].read_text() == '{"format": 2}'


def test_a_folder_that_cannot_be_written_warns_once_and_this_process_still_learns(gpu, monkeypatch, caplog):
    monkeypatch.setenv("VACATE_CACHE_DIR", write("a file", ""))
    assert [budget(auto, "1GiB") for _ in range(3)] == [None, margin("1GiB"), margin("1GiB")]
    assert caplog.text.count("Set VACATE_CACHE_DIR") == 1


def test_it_is_kept_in_the_users_cache_folder(gpu, monkeypatch, tmp_path):
    monkeypatch.delenv("VACATE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    auto("1GiB")
    (stored,) = (json.loads(path.read_text()) for path in tmp_path.glob("vacate/budgets/*.json"))
    assert (stored["format"], stored["stage"], stored["peaks"]) == (1, "take", [GiB + CONTEXT])


def test_many_processes_lose_no_peak_and_the_folder_is_bounded(program, monkeypatch):
    code = "from vacate._store import peaks\nfor _ in range(50): peaks.change('a' * 32, '', '', lambda old: [*old, 1])"
    assert [one.wait() for one in [program(code) for _ in range(4)]] == [0] * 4
    assert len(peaks.read("a" * 32)) == 200
    monkeypatch.setattr(peaks, "MOST_FILES", 3)
    write(peaks.folder() / "mine.json", "")
    for number in range(5):
        peaks.change(f"{number:032}", "", "", lambda _: [1])
        os.utime(peaks.folder() / f"{number:032}.json", (number,) * 2)
    assert [path.stem[-1] for path in files()] == ["3", "4", "a", "e"]


def test_only_gpu_memory_can_be_auto_and_a_figure_replaces_it(gpu):
    with pytest.raises(ValueError, match="only gpu_memory is learned"):
        vacate.stage(abs, host_memory="auto")
    with pytest.raises(ValueError, match="or as 'auto'"):
        vacate.stage(abs, gpu_memory="automatic")
    report = auto.options(gpu_memory="2GiB").with_report("1GiB").report
    assert (report.gpu_budget_bytes, report.gpu_budget_auto, files()) == (2 * GiB, False, [])
    with vacate.reserve(gpu_memory="auto") as devices:
        assert len(devices) == 1


PIPELINE = """
    import time, vacate
    from support import hold
    def stage(name, budget):
        return vacate.stage(lambda *_: (hold("1GiB"), time.sleep(0.6)), name=name, gpu_memory=budget)
    crowd = [stage("crowded", None).bind() for _ in range(2)]
    alone = stage("alone", None).bind(crowd)
    pipeline = [stage(*one).bind(alone) for one in (("roomy", "10GiB"), ("snug", "2GiB"), ("learner", "auto"))]
"""


def test_the_table_and_the_page_show_budgets_and_suggest_figures(gpu):
    table = cli("run", write("pipeline.py", PIPELINE)).stdout
    assert cli("report").returncode == 0
    for text in (table, Path("vacate-report.html").read_text().replace("&#x27;", "'")):
        assert "budget" in text and "none (auto)" in text and text.count("Try gpu_memory='2GiB' or 'auto'.") == 2
        assert "Stage 'crowded' had the GPU to itself while others waited, and peaked at 1.29 GiB." in text
        assert "Stage 'roomy' has a budget of 10 GiB, and peaked at 1.29 GiB." in text


@pytest.mark.parametrize("from_a_file", [True, False])
def test_a_command_that_needs_more_never_runs_on_input_that_it_has_used_up(gpu, from_a_file):
    code = "import sys, time, simgpu; size = sys.stdin.read(); simgpu.allocate(size); time.sleep(0.6); print(size)"
    for size in ("1GiB", "4GiB"):
        with open(write("in", size)) as file:
            source = {"stdin": file} if from_a_file else {"input": size}
            done = cli("exec", "--gpu-memory", "auto", "--", sys.executable, "-c", code, **source)
        assert (done.returncode, done.stdout) == (0, f"{size}\n") and "left running" not in done.stderr


def test_an_error_that_only_quotes_the_words_keeps_its_type_and_runs_once(gpu):
    stage = vacate.stage(lambda text: (take("1GiB"), int(text)), gpu_memory="auto")
    stage("1")
    with pytest.raises(ValueError, match="invalid literal"):
        stage("CUDA out of memory")
    assert len(notes("runs")) == 2
