"""Read a transform's vocabularies, with no TensorFlow."""

import gzip
import json
from pathlib import Path

from ..._store.summaries import Vocabulary, stored_in
from .tables import records_in

_NO_TOKEN = "49d0cd50-04bb-48c0-bc6f-5b575dce351a"  # what Transform writes into an empty vocabulary


def vocabularies_in(transform_dir: str | Path) -> dict[str, Vocabulary]:
    if (summary := stored_in(transform_dir)) and summary.vocabularies is not None:
        return summary.vocabularies
    names = Path(transform_dir, "transformed_metadata", "asset_map")
    return {name: Vocabulary(file) for name, file in json.loads(names.read_bytes() if names.exists() else "{}").items()}


def tokens_of(vocabulary: Vocabulary, transform_dir: str | Path) -> list[str] | list[int]:
    path = Path(transform_dir, "transform_fn", "assets", vocabulary.file)
    if (packed := path.with_name(f"{path.name.removesuffix('.tfrecord.gz')}.tfrecord.gz")).exists():
        with gzip.open(packed) as file:
            lines = list(records_in(file))  # type: ignore[arg-type]
    else:
        lines = path.read_bytes().split(b"\n")[:-1]
    tokens = [
        (line.partition(b" ")[2] if vocabulary.has_counts else line).decode(errors="surrogateescape") for line in lines
    ]
    return list(map(int, tokens)) if vocabulary.of_integers else [one for one in tokens if one != _NO_TOKEN]
