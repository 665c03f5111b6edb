"""Apply a stage's limits in each Python that it starts, then run the user's own sitecustomize."""

import os
import sys


def _start() -> None:
    import importlib.machinery
    import importlib.util

    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        if sys.version_info >= (3, 10):  # noqa: UP036 - a stage can start any Python
            # By its path, since that Python need not have vacate installed.
            package = os.path.join(os.path.dirname(os.path.dirname(here)), "__init__.py")
            spec = importlib.util.spec_from_file_location("_vacate_stages", package)
            assert spec and spec.loader
            sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            importlib.import_module(f"{spec.name}.limits.environment").install()
            importlib.import_module(f"{spec.name}.locating.stack_dumps").install()
            if "VACATE_PROFILE" in os.environ and importlib.util.find_spec("vacate_stages"):  # it needs our libraries
                importlib.import_module("vacate_stages.locating.line_profile").start()
            if "VACATE_READS" in os.environ:
                importlib.import_module(f"{spec.name}.reads.recording").install_in_child()
    finally:
        theirs = importlib.machinery.PathFinder.find_spec("sitecustomize")
        if theirs and theirs.loader:
            module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(theirs)
            theirs.loader.exec_module(module)


if __name__ == "sitecustomize":
    _start()
