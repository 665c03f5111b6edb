"""What type checkers must make of the public API. `make lint` gives this to mypy and pyright, and nothing runs it."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import assert_type

import vacate


@vacate.stage(gpu_memory="4GiB", keep_warm=60)
def embed(text: str, *, scale: float = 1.0) -> list[float]:
    return [len(text) * scale]


@vacate.stage
def batches(count: int) -> Iterator[bytes]:
    yield bytes(count)


@vacate.stage(gpus=0)
async def fetch(name: str) -> int:
    return len(name)


@vacate.stage
async def stream() -> AsyncIterator[str]:
    yield ""


class Embedder:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def encode(self, text: str) -> list[float]:
        return [len(text)]

    def __call__(self, text: str) -> int:
        return len(text)


async def use() -> None:
    assert_type(embed("a", scale=2), list[float])
    assert_type(embed.with_report("a").value, list[float])
    assert_type(embed.options(retries=1)("a"), list[float])
    assert_type(await embed.aio("a"), list[float])
    assert_type(vacate.run(embed.bind("a")).value, list[float])
    assert_type(vacate.run([embed.bind("a"), embed.bind("b")]).value, list[list[float]])
    assert_type(vacate.run({"a": embed.bind("a")}, keep_going=True).value, dict[str, list[float]])
    assert_type(embed.local("a"), list[float])

    assert_type(embed.map(["a"], kwargs={"scale": 2}, concurrency=2), list[list[float]])
    assert_type(embed.map(["a"], return_exceptions=True), list[list[float] | Exception])
    assert_type(embed.map(["a"], lazy=True), Sequence[list[float]])
    assert_type(embed.map.with_report(["a"]).value, list[list[float]])
    assert_type(vacate.run(embed.map.bind(stream.bind())).value, list[list[float]])

    assert_type(batches(1), Sequence[bytes])
    assert_type(fetch("a"), int)
    assert_type(stream(), Sequence[str])

    session = vacate.stage(Embedder, gpu_memory="4GiB").session("folder")
    with session as embedder:
        assert_type(embedder.encode("a"), list[float])
        assert_type(embedder("a"), int)
    assert_type(session.report, vacate.Report | None)
    assert_type(vacate.release(), list[vacate.Report])

    # Each of these must be an error, or its comment is one.
    embed(1)  # type: ignore
    await embed.aio(text=1)  # type: ignore
    embed.map(["a"], workers=2)  # type: ignore
    embed.options(keep_warm="long")  # type: ignore
    vacate.stage(Embedder).session(1)  # type: ignore
