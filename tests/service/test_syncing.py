"""A graph's results reach the disk while the next node runs, and are trusted after a power cut only if they have."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

import vacate
from support import note, notes, wait_for


@vacate.stage
def prepare():
    note("prepared")
    (vacate.output_dir() / "rows").write_text("1")
    return 1


@vacate.stage
def train(rows):
    note("trained")
    return rows + 1


def before_each_sync(monkeypatch, action):
    fsync = os.fsync

    def sync(fd):
        action(Path(os.readlink(f"/proc/self/fd/{fd}")))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", sync)


def restart_the_machine():
    for path in Path(".vacate/published").glob("*.json"):
        stored = json.loads(path.read_text())
        assert stored["boot"]
        path.write_text(json.dumps(stored | {"boot": "an earlier one"}))


def test_the_next_node_does_not_wait_for_the_disk_and_the_run_does(monkeypatch):
    synced = []

    def slow_disk(path):
        if path.name == "rows":
            wait_for(lambda: notes("trained"), "the next node", seconds=30)
        synced.append((path, bool(list(Path(".vacate").glob("attempts/prepare-*/synced")))))

    before_each_sync(monkeypatch, slow_disk)
    assert vacate.run(train.bind(prepare.bind())).value == 2
    for stored in ("prepare-*/value", "prepare-*/files/rows", "prepare-*/files", "attempts", "published/*.json"):
        assert next(was_marked for path, was_marked in synced if path.match(stored)) is False, stored
    assert len(list(Path(".vacate").glob("attempts/*/synced"))) == 2


def test_a_result_that_never_reached_the_disk_is_reused_only_until_the_machine_restarts():
    def run():
        return vacate.run(prepare.bind(), resume=True).report.status

    def lose_the_sync():
        (marker,) = Path(".vacate").glob("attempts/*/synced")
        marker.unlink()

    run()
    lose_the_sync()  # as if its caller had been killed
    assert run() == "reused"
    restart_the_machine()
    assert run() == "reused"
    lose_the_sync()
    assert run() == "succeeded" and len(notes("prepared")) == 2


def test_a_disk_that_refuses_fails_the_run_and_leaves_the_checkpoint_and_nothing_to_reuse(monkeypatch):
    @vacate.stage
    def fit():
        (vacate.checkpoint_dir() / "epoch").write_text("9")

    def full_disk(path):
        if path.name == "value":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before_each_sync(monkeypatch, full_disk)
    with pytest.raises(vacate.StageError, match=r"'fit' finished, but .* not be stored.*No space") as raised:
        vacate.run(train.bind(fit.bind()))
    assert [one.status for one in raised.value.reports] == ["succeeded", "skipped"]
    assert not os.listdir(".vacate/published") and list(Path(".vacate").glob("checkpoints/*/epoch"))


@pytest.mark.parametrize("error", [OSError(errno.EMFILE, "Too many open files"), MemoryError()])
def test_a_sync_that_fails_for_another_reason_ends_the_run_and_keeps_the_result(monkeypatch, error):
    def fail(path):
        if path.name == "rows":
            raise error

    with monkeypatch.context() as patches:
        before_each_sync(patches, fail)
        with pytest.raises((vacate.StageError, MemoryError)):
            vacate.run(train.bind(prepare.bind()))
    assert vacate.run(prepare.bind(), resume=True).report.status == "reused"


def test_files_may_be_removed_while_they_are_synced(monkeypatch):
    listdir = os.listdir

    def remove_first(path):
        if str(path).endswith("/files"):
            shutil.rmtree(path)
        return listdir(path)

    monkeypatch.setattr(os, "listdir", remove_first)
    assert vacate.run(prepare.bind()).value == 1 and not list(Path(".vacate").glob("attempts/*/files"))
