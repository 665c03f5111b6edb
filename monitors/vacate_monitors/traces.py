"""A record of what a driver showed, as JSON Lines, which can be replayed through the verdict anywhere.

Sizes are bytes. It has no names of users, hosts, programs or files, and no device's UUID.
"""

from collections.abc import Iterable
from typing import Literal

import msgspec

from .samples import Sample
from .verdict import Judgement, Verdict, judge_samples


class Header(msgspec.Struct, tag="header"):
    format: Literal[1]
    driver: str | None
    gpu: str
    capacity: int | None
    python: str


class Scenario(msgspec.Struct, tag="scenario"):
    """The lines up to the next result are its. Their times are seconds since its start."""

    name: str


class Look(msgspec.Struct, tag="sample"):
    sample: Sample


class Event(msgspec.Struct, tag="event"):
    at: float
    kind: str


class Result(msgspec.Struct, tag="result"):
    verdict: Verdict | None
    peak: int | None
    outcome: str  # how the stage ended, which `vacate doctor` compares with what it should have done
    used_later: int | None  # the device's use a moment after the verdict, which shows a release that came too early


Line = Header | Scenario | Look | Event | Result


def encode(lines: Iterable[Line]) -> bytes:
    return msgspec.json.Encoder().encode_lines(lines)


def decode(text: bytes) -> list[Line]:
    return msgspec.json.Decoder(Line).decode_lines(text)


def replay(lines: Iterable[Line]) -> list[tuple[Scenario, list[Sample], Judgement, Result]]:
    """Each scenario that ran, with the verdict that today's rules give it."""
    found: list[tuple[Scenario, list[Sample], Judgement, Result]] = []
    scenario, samples = Scenario(""), list[Sample]()
    for line in lines:
        if isinstance(line, Scenario):
            scenario, samples = line, []
        elif isinstance(line, Look):
            samples.append(line.sample)
        elif isinstance(line, Result) and samples:
            found.append((scenario, samples, judge_samples("the GPU", samples), line))
    return found
