"""The two stages that each recipe in this folder runs. Put your own GPU work in them."""

from pathlib import Path

import vacate


@vacate.stage(gpu_memory="auto")
def preprocess(day: str) -> str:
    (path := vacate.output_dir() / "features.txt").write_text(f"features of {day}")
    return str(path)


@vacate.stage
def train(features: str) -> int:
    return len(Path(features).read_text())
