"""Run tests/gpu and record a trace, with nothing installed but Python and the frameworks: offline.py [TRACE]

The wheels that `make gpu-wheels` has gathered are unpacked into a temporary folder. If the machine has NumPy
already, that one is used, since its frameworks were built for it.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def main(trace):
    wheels = sorted((ROOT / "wheels").glob("*.whl"))
    if not wheels:
        sys.exit("There are no wheels. Run `make gpu-wheels` on a machine with a network, and bring the folder along.")
    with tempfile.TemporaryDirectory() as folder:
        for wheel in wheels:
            if not (wheel.name.startswith("numpy-") and importlib.util.find_spec("numpy")):
                zipfile.ZipFile(wheel).extractall(f"{folder}/site-packages")
        roots = [*(str(ROOT / name) for name in ("service", "stages", "monitors")), f"{folder}/site-packages"]
        path = os.pathsep.join(filter(None, [*roots, os.environ.get("PYTHONPATH")]))
        env = os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        commands = (["vacate", "doctor", "--record", trace], ["pytest", "-ra", "-m", "gpu", ROOT / "tests/gpu"])
        return max(abs(subprocess.run([sys.executable, "-m", *command], env=env).returncode) for command in commands)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if sys.argv[1:] else time.strftime("trace-%Y%m%d-%H%M%S.jsonl")))
