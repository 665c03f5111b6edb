"""publish_to: a stage's files appear at the user's path, whole, and only after the verdict."""

import os
import tempfile
from pathlib import Path

import pytest

import vacate
from support import cli, hold, in_background, leases, wait_for, write
from vacate._store import publishing


def produce(text, fails=False):
    hold("1GiB") if os.environ["CUDA_VISIBLE_DEVICES"] else None
    write(vacate.output_dir() / text / "rows", text)
    (vacate.output_dir() / "latest").symlink_to(vacate.output_dir() / text)
    assert not fails
    return vacate.output_dir() / text / "rows"


stage = vacate.stage(produce, publish_to="data/vectors")
TARGET = Path("data/vectors")


def content(folder=TARGET):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("rows") if "latest" not in path.parts)


@pytest.mark.parametrize("call", [stage, stage.options(keep_warm=60), lambda text: vacate.run(stage.bind(text)).value])
def test_it_appears_only_after_release_and_replaces_the_last_version_whole(gpu, call):
    call("old")
    gpu.set(hold_release=1)
    later = in_background(call, "new")
    wait_for(lambda: ("produce", "verifying") in leases())
    assert content() == ["old/rows"]
    gpu.set(hold_release=0)
    assert later.result().read_text() == "new" and content() == ["new/rows"]
    assert sorted(os.listdir(TARGET)) == ["latest", "new"] and os.readlink(TARGET / "latest") == "new"
    assert sorted(os.listdir("data")) == [".vectors.vacate.json", "vectors"]


def test_a_failed_withheld_or_empty_stage_leaves_the_last_good_version_and_resume_publishes(gpu):
    stage("good")
    with pytest.raises(AssertionError):
        stage("bad", fails=True)
    with pytest.raises(vacate.StageError, match="wrote nothing"):
        vacate.stage(abs, publish_to=TARGET)(1)
    with pytest.raises(KeyError), stage.session("bad"):
        raise KeyError
    gpu.set(hold_release=1)
    node = stage.options(release_timeout=0.1).bind("late")
    with pytest.raises(vacate.MemoryNotReleasedError):
        vacate.run(node)
    assert content() == ["good/rows"]
    gpu.set(hold_release=0)
    assert vacate.run(node, resume=True).report.status == "reused" and content() == ["late/rows"]
    folder = TARGET.stat().st_ino
    vacate.run(node, resume=True)
    assert TARGET.stat().st_ino == folder  # a sensor sees no change where there is none
    with stage.session("session"):
        assert content() == ["late/rows"]
    assert content() == ["session/rows"]


def test_gc_never_touches_it():
    vacate.run(stage.bind("kept"))
    vacate.run(vacate.stage(abs).bind(1))
    assert "removed" in cli("gc", "--older-than", "0").stdout and (TARGET / "latest/rows").read_text() == "kept"


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize("mine", ["mine", "old/rows"])
def test_it_never_replaces_what_vacate_did_not_publish(ours_first, mine):
    stage("old") if ours_first else None
    write(TARGET / mine, "precious")
    with pytest.raises(vacate.WorkspaceError, match=f"{mine} is not as vacate published it") as raised:
        stage("new")
    assert raised.value.report is None or raised.value.report.verdict is None
    assert (TARGET / mine).read_text() == "precious"


def test_a_file_that_comes_while_the_stage_runs_is_kept_too():
    with pytest.raises(vacate.StageError, match=r"nothing was published.*kept in"):
        vacate.stage(lambda: (produce("new"), write(TARGET / "mine", "")), publish_to=TARGET)()
    assert os.listdir(TARGET) == ["mine"]


def test_on_another_file_system_and_on_one_that_cannot_exchange_folders(monkeypatch):
    monkeypatch.setattr(publishing, "_RENAME_EXCHANGE", 1 << 20)  # the kernel refuses it, as NFS does the real one
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for text in ("old", "new"):
            stage.options(publish_to=Path(folder, "out"))(text)
        assert content(Path(folder)) == ["out/new/rows"]


def test_a_map_publishes_its_reused_items_files_too():
    for texts in (["a"], ["b", "a"], ["b", "a"]):
        vacate.run(stage.map.bind(texts), resume=True)
        assert content() == [f"{at}/{text}/rows" for at, text in enumerate(texts)]


def test_a_command_publishes_only_if_it_succeeds():
    for text, code in (("good", 0), ("bad", 4)):
        script = f'echo {text} > "$VACATE_OUTPUT_DIR/rows"; exit {code}'
        assert cli("exec", "--publish-to", TARGET, "--", "sh", "-c", script).returncode == code
        assert (TARGET / "rows").read_text() == "good\n"
    assert "is a file" in cli("exec", "--publish-to", TARGET / "rows", "--", "true").stderr


def test_bad_paths_are_refused_at_once():
    with pytest.raises(ValueError, match="local or mounted"):
        stage.options(publish_to="s3://bucket/out")
    with pytest.raises(ValueError, match=r"'produce\[a\]' and stage 'produce\[b\]' both have publish_to"):
        vacate.run([stage.bind("a"), stage.bind("b")])


def test_it_is_independent_of_the_workspace_and_of_the_checkpoint():
    def train():
        write(vacate.checkpoint_dir() / "best", "weights")
        (vacate.output_dir() / "best").symlink_to(vacate.checkpoint_dir() / "best")
        return write(vacate.output_dir() / "rows", "good")

    trainer = vacate.stage(train, publish_to=TARGET)
    for run in (trainer, lambda: vacate.run(trainer.bind()).value):
        write(run(), "changed by a later stage")
        assert [(TARGET / name).read_text() for name in ("best", "rows")] == ["weights", "good"]


def test_what_a_stage_has_just_produced_is_published_whatever_its_size_and_time():
    def unpack(text):
        (file := vacate.output_dir() / "model").write_text(text)
        os.utime(file, (1, 1))
        (vacate.output_dir() / "link").symlink_to(f"/elsewhere/{text}")

    for text in "aba":
        vacate.run(vacate.stage(unpack, publish_to="out").bind(text), resume=True)
        assert (Path("out/model").read_text(), os.readlink("out/link")) == (text, f"/elsewhere/{text}")


@pytest.mark.parametrize("in_a_graph", [False, True])
def test_a_map_with_a_failed_item_leaves_the_last_good_version_and_says_so(in_a_graph):
    def half(number):
        (vacate.output_dir() / "rows").write_text(str(number))
        return 1 / number

    each = vacate.stage(half, publish_to="out").map
    each([1, 2])
    with pytest.warns(RuntimeWarning, match=r"1 of the items of stage 'half' failed, so .*out keeps its last version"):
        if in_a_graph:
            vacate.run(each.bind([3, 0], return_exceptions=True))
        else:
            each([3, 0], return_exceptions=True)
    assert [Path(f"out/{index}/rows").read_text() for index in (0, 1)] == ["1", "2"]


def test_a_link_to_a_file_of_the_previous_version_becomes_that_file():
    vacate.stage(lambda: (vacate.output_dir() / "vocabulary").write_text("words"), publish_to="out")()
    earlier = os.path.abspath("out/vocabulary")
    vacate.stage(lambda: (vacate.output_dir() / "vocabulary").symlink_to(earlier), publish_to="out")()
    assert Path("out/vocabulary").read_text() == "words" and not os.path.islink("out/vocabulary")


def test_files_are_synced_before_the_rename_that_publishes_them_and_their_folder_after(monkeypatch):
    steps, fsync = [], os.fsync

    def note_sync(fd):
        steps.append((Path(os.readlink(f"/proc/self/fd/{fd}")), Path("out").exists()))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", note_sync)
    save = vacate.stage(lambda: (vacate.output_dir() / "model").write_text("1"))
    save()
    assert not steps
    save.options(publish_to="out")()
    assert [published for path, published in steps if path.match(".out.vacate-*/model")] == [False]
    assert (Path.cwd(), True) in steps
