"""Write one of everything that vacate stores into the folder given, with the vacate that is importable.

Run it from a checkout of the release whose formats are to be kept, with tests and tests/simgpu on PYTHONPATH.
"""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import simgpu
import support
import vacate
import vacate.tft

PLACE = Path("/tmp/vacate-released")  # stored paths start with this
MEMORY_TEST = "import support\ndef test_hold(vacate_memory):\n    vacate_memory(support.hold, '1GiB')\n"


def write_all(rig):
    for name in ("job.py", "map_job.py"):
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


def main(target):
    PLACE.mkdir()
    os.chdir(PLACE)
    os.environ.update(VACATE_RUNTIME_DIR=str(PLACE / "runtime"), VACATE_CACHE_DIR=str(PLACE / "cache"))
    with simgpu.Rig() as rig, rig.activate():
        write_all(rig)
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    for path in PLACE.rglob("*.json*"):
        path.write_text(path.read_text().replace(boot, "BOOT"))
    for name in ("workspace", "map-workspace", "cache"):
        shutil.copytree(name, target / name, ignore=shutil.ignore_patterns(".gitignore", "lock"))
    for name in ("objects.pickle", "report.pickle", "vacate-baseline.json", "lease.json", "totals.json"):
        shutil.copy(name, target)
    shutil.rmtree(PLACE)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
