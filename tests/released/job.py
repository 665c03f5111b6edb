"""The pipeline behind the stored workspaces. Its code is part of their resume keys, so do not change it."""

import dataclasses
from typing import TypedDict

import simgpu
import vacate
from vacate import output_dir, reserve, run


@dataclasses.dataclass
class Scale:
    factor: int

    def apply(self, number):
        return self.factor * number


class Row(TypedDict):
    text: str


@vacate.stage(gpus=0, version="1", env={"MODE": "a"})
def prepare(rows, table):
    (output_dir() / "note.txt").write_text("whole")
    scale = Scale(len(rows))
    return {"scale": scale, "method": scale.apply, "row": Row, "helpers": (run, reserve), "table": table}


@vacate.stage(gpu_memory="2GiB", release_timeout=0.1)
def embed(prepared):
    simgpu.allocate("1GiB")
    return prepared["method"](7), prepared["row"](text="a"), [helper.__name__ for helper in prepared["helpers"]]


shared = {"text": "again?", "id": 3}
rows = [{"text": f"is this row {number}?", "id": number} for number in range(300)] + [shared, shared, (1, "a"), [2.5]]
pipeline = embed.bind(prepare.bind(rows, {"words": ["a", "b*", "é"] * 200, "flags": {1, 2}, "raw": b"x"}))
