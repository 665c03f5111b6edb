"""Write one of everything that vacate stores into the folder given, with the vacate that is importable.

Run it from a checkout of the release whose formats are to be kept, with tests and tests/simgpu on PYTHONPATH.
"""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import jobs
import simgpu
import support
import vacate
import vacate.tft

PLACE = Path("/tmp/vacate-released")  # stored paths start with this
MEMORY_TEST = "import support\ndef test_hold(vacate_memory):\n    vacate_memory(support.hold, '1GiB')\n"


def write_results(rig):
    for name in ("job.py", "map_job.py", "files_job.py"):
        shutil.copy(Path(__file__).with_name(name), PLACE)
    result = vacate.stage(lambda: subprocess.Popen(["sleep", "600"]) and 5, name="stray").with_report()
    stage = vacate.stage(abs, gpu_memory="50%", env={"A": "b"})
    transformed = vacate.tft.Transformed("transform", {"train": []}, {"train": 0}, 8, b"")
    Path("objects.pickle").write_bytes(pickle.dumps((result, stage, vacate.tft.transform, transformed)))
    Path("report.pickle").write_bytes(pickle.dumps(result.report))

    Path("test_memory.py").write_text(MEMORY_TEST)
    subprocess.run([sys.executable, "-m", "pytest", "-q", "--vacate-update-baseline"], check=True)

    gate = support.Gate(PLACE)
    call = support.in_background(vacate.stage(support.hold, gpu_memory="10GiB"), "1GiB", gate)
    gate.news()
    (lease,) = Path("runtime/leases").iterdir()
    support.wait_for(lambda: str(simgpu.GiB + support.CONTEXT) in lease.read_text())
    shutil.copy(lease, "lease.json")
    gate.open()
    call.result()

    rig.set(hold_release=1)
    assert support.cli("run", "job.py", "--workspace", "workspace").returncode == 3
    rig.set(hold_release=0)
    rig.set(hold_release=1)
    assert support.cli("run", "map_job.py", "--workspace", "map-workspace").returncode == 3
    shutil.copy("runtime/history/totals.json", ".")


def write_without_sizes(rig):
    """A withheld graph and a withheld call, beside unlisted memory, where the worker counts its own."""
    rig.clear()
    rig.set(hide_processes=1, hold_release=1)
    with support.Stranger() as stranger:
        stranger("allocate('3GiB')")
        assert support.cli("run", "job.py", "--workspace", "unsized-workspace").returncode == 3
        with contextlib.suppress(vacate.MemoryNotReleasedError):
            vacate.stage(support.hold, name="call", release_timeout=0)("2GiB")
    shutil.move(next(Path(".vacate/calls").iterdir()), "withheld-call")
    shutil.copytree("runtime/contexts", "contexts")


def write_files(rig):
    """Logs, a checkpoint, a list of reads, a publish_to folder, a transform, a command and a trace."""
    rig.clear()
    Path("input.txt").write_text("read")
    assert support.cli("run", "files_job.py", "--keep-going", "--workspace", "files-workspace").returncode == 1
    transformed = vacate.tft.transform.options(gpus=0)(jobs.preprocessing_fn, jobs.write_rows("rows.csv", 12))
    shutil.move(Path(transformed.transform_dir).parent, "transform")
    Path("transformed.pickle").write_bytes(pickle.dumps(transformed))
    Path("command.pickle").write_bytes(pickle.dumps(vacate.command(["sh", "-c", "echo ran >$VACATE_OUTPUT_DIR/out"])))
    assert support.cli("doctor", "--record", "trace.jsonl").returncode == 0


def main(target):
    PLACE.mkdir()
    os.chdir(PLACE)
    os.environ.update(VACATE_RUNTIME_DIR=str(PLACE / "runtime"), VACATE_CACHE_DIR=str(PLACE / "cache"))
    with simgpu.Rig() as rig, rig.activate():
        for write in (write_results, write_without_sizes, write_files):
            write(rig)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    for path in PLACE.rglob("*.json*"):
        path.write_text(path.read_text().replace(boot, "BOOT"))
    prefix = os.fsencode(sys.base_prefix)  # pickled code names its file, and a pickle's lengths must not change
    for path in PLACE.glob("*workspace/attempts/*/value"):
        path.write_bytes(path.read_bytes().replace(prefix, b"/python".ljust(len(prefix), b"_")))
    for name in (*Path().glob("*workspace"), "cache", "contexts", "withheld-call", "public", "transform"):
        shutil.copytree(name, target / name, ignore=shutil.ignore_patterns(".gitignore", "lock"))
    for name in (*Path().glob("*.pickle"), "vacate-baseline.json", "lease.json", "totals.json", "trace.jsonl"):
        shutil.copy(name, target)
    shutil.rmtree(PLACE)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
