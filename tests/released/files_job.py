"""Stages that store files of each kind. Their code is part of their resume keys, so do not change it."""

from pathlib import Path

import vacate


@vacate.stage(gpus=0, publish_to="public/latest")
def publish():
    print("publishing")
    (vacate.output_dir() / "copy.txt").write_text(Path("input" + ".txt").read_text())


@vacate.stage(gpus=0)
def go_on():
    step = vacate.checkpoint_dir() / "step"
    if not step.exists():
        step.write_text("7")
        raise RuntimeError("preempted")
    return step.read_text()


pipeline = [publish.bind(), go_on.bind()]
