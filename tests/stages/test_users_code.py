"""Which files are the user's code. tests/parity/test_project.py has real installers."""

import json
import os
import sys
import sysconfig
from pathlib import Path

import pytest

from support import python, write
from vacate_stages import users_code

LOCAL = json.dumps({"url": "file:///wheels/some.whl"})
PUBLIC = "Project-URL: Source, https://example.invalid"


def install(folder, name, metadata="", **files):
    write(f"{folder}/{name}/__init__.py", "RATE = 1\ndef rate():\n    return RATE")
    for file, text in {"RECORD": f"{name}/__init__.py,,", "METADATA": f"Name: {name}\n{metadata}", **files}.items():
        write(f"{folder}/{name}-1.0.dist-info/{file}".replace("direct_url", "direct_url.json"), text)
    return str(Path(folder, name, "__init__.py").absolute())


@pytest.mark.parametrize("folder", ["site-packages", "target"])
@pytest.mark.parametrize(
    ("how", "is_users"),
    [
        ({}, False),
        ({"metadata": "Requires-Dist: vacate[tft]>=0.3"}, True),
        ({"metadata": "Requires-Dist: vacate-other"}, False),
        ({"direct_url": LOCAL, "metadata": PUBLIC}, True),
        ({"direct_url": LOCAL, "INSTALLER": "conda"}, False),
        ({"direct_url": json.dumps({"url": "https://example.invalid/some.git"})}, False),
    ],
)
def test_a_distribution_is_a_library_wherever_it_lies_unless_it_is_the_users(folder, how, is_users, monkeypatch):
    file = install(folder, "some", **how)
    monkeypatch.syspath_prepend(os.path.abspath(folder))
    assert users_code.is_users_file(file) == is_users != users_code.is_library("some")
    assert users_code.is_users_file(os.path.abspath(f"{folder}/unlisted.py")) == (folder == "target")


def test_public_libraries_stay_libraries_where_everything_was_installed_from_files():
    files = [install("site-packages", name, PUBLIC, direct_url=LOCAL) for name in ("cloudpickle", "public")]
    files.append(install("site-packages", "private", direct_url=LOCAL))
    assert list(map(users_code.is_users_file, [*files, os.__file__])) == [False, False, True, False]


def test_a_variable_names_further_packages_as_the_users():
    install("site-packages", "helpers")
    script = "import helpers, vacate; helpers.RATE = 9; print(vacate.stage(helpers.rate)())"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([os.path.abspath("site-packages"), *sys.path])}
    assert [python(script, env=env), python(script, env=env | {"VACATE_OWN_PACKAGES": "a,helpers"})] == ["1\n", "9\n"]


def test_libraries_that_are_taken_for_the_users_code_still_work():
    Path("copied").mkdir()
    for name in ("attr", "click", "dateutil", "requests", "rich", "tqdm", "yaml"):
        Path("copied", name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    script = """
        import io, attr, click, dateutil.parser, requests, rich.console, tqdm, yaml, vacate
        from vacate_stages import users_code
        def use():
            (console := rich.console.Console(file=io.StringIO())).print(attr.make_class("Made", ["a"])(1))
            texts = console.file.getvalue(), click.style("a", fg="red"), requests.utils.requote_uri("a b")
            return texts, dateutil.parser.parse("2020-01-02"), yaml.safe_load("a: 1"), [*tqdm.trange(2, disable=True)]
        stage = vacate.stage(use)
        print(users_code.is_users(yaml), use() == stage() == vacate.run(stage.bind(), resume=True).value)
    """
    assert python(script, env=os.environ | {"PYTHONPATH": os.pathsep.join(["copied", *sys.path])}) == "True True\n"
