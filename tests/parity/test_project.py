"""One real project gives the plain call's results however it is installed, while all its inputs change."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support import write

HERE, SITE = Path(__file__).parent, Path(sysconfig.get_path("purelib"))
LIBRARIES = "antlr4", "dotenv", "python_dotenv", "hydra", "omegaconf", "polars", "pydantic"
WAYS = "script", "editable", "wheel", "index", "libraries on the path", "libraries with no records"


def run(*command, **env):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | env, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


class Project:
    def __init__(self, way):
        self.way, self.source, self.python = way, Path("source").absolute(), Path("venv/bin/python").absolute()
        shutil.copytree(HERE / "project", self.source)
        run(sys.executable, "-m", "venv", "--without-pip", "venv")
        write(next(Path("venv").glob("lib/*/site-packages")) / "more.pth", f"import site; site.addsitedir('{SITE}')")
        self.path = [] if way in ("editable", "wheel", "index") else [self.source]
        if way.startswith("libraries"):
            Path("libraries").mkdir()
            self.path.append(Path("libraries").absolute())
            for one in (one for name in LIBRARIES for one in SITE.glob(f"{name}*")):
                if way == "libraries on the path" or one.suffix != ".dist-info":
                    Path("libraries", one.name).symlink_to(one)
        self.install()

    def install(self):
        pip = (
            self.python,
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-index",
            "--no-build-isolation",
            "--force-reinstall",
        )
        if self.way == "editable":
            run(*pip, "-e", self.source)
        elif self.way in ("wheel", "index"):
            run(sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", "dist", self.source)
            run(*pip, *(Path("dist").glob("*.whl") if self.way == "wheel" else ["--find-links", "dist", "forecast"]))

    def computed(self, *arguments):
        """The stages that were not reused, once the results are seen to be the plain ones."""
        plain, isolated = (
            run(self.python, "-m", "forecast", *arguments, PYTHONPATH=os.pathsep.join(map(str, path)))
            for path in ([HERE / "without_vacate", *self.path], self.path)
        )
        assert re.findall("result: .*", isolated.stdout) == (expected := re.findall("result: .*", plain.stdout))
        assert expected
        return " ".join(re.findall("computed: ?(.*)", isolated.stderr))


@pytest.mark.parametrize("way", WAYS)
def test_a_project_gives_the_plain_results_while_its_code_configuration_and_data_change(way, monkeypatch):
    project = Project(way)
    write("orders.csv", "amount\n1\n2\n3\n")
    write(".env", "SHOP=north")
    assert project.computed() == "load price total"
    assert project.computed() == ""

    monkeypatch.setenv("REGION", "west")
    assert project.computed() == "total"
    if way in ("index", "libraries with no records"):  # these differ from the others only in whose code is whose
        return
    write(".env", "SHOP=north\nFORECAST_TAX=0.5")
    assert project.computed() == "price total"
    write("orders.csv", "amount\n1\n2\n3\n4\n")
    assert project.computed() == "load price total"

    steps = project.source / "forecast/steps.py"
    steps.write_text(steps.read_text().replace("sum(prices)", "max(prices)"))
    project.install()
    assert project.computed() == "total"

    if way == "wheel":  # here the user's code is hardest to tell from a library's
        write(".env", "SHOP=south\nFORECAST_TAX=0.5")
        assert project.computed() == "total"
        monkeypatch.setenv("CURRENCY", "USD")
        assert "total" in project.computed()
        assert project.computed("--multirun", "rate=2,3").count("price") == 2
