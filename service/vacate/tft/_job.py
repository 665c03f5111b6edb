"""One Transform job, inside its worker: read, analyse, then apply."""

import json
import os
import pickle
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import apache_beam as beam
import msgspec
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam
from tensorflow_transform.tf_metadata import metadata_io
from tfx_bsl.tfxio import tensor_adapter, tensor_representation_util

from vacate_stages.process import worker

from .._events import log
from .._stage import output_dir
from .._store.files import from_json, write_json
from . import _formats, _schema, _spool, _steps
from ._request import Request
from ._runner import Runner
from ._text import InputError
from ._transformed import Transformed

_BATCH_SIZE_VARIABLE = "VACATE_TRANSFORM_BATCH_SIZE"
_READING_FILE = "vacate.json"


class _Reading(msgspec.Struct):
    """How the analysed data was read."""

    format: Literal[1]
    text_gaps: tuple[str, ...]


def run(request: Request) -> Transformed:
    folder = output_dir()
    try:
        return _Job(request, folder).run()
    finally:
        shutil.rmtree(folder / "scratch", ignore_errors=True)
        if not any(folder.iterdir()):
            folder.rmdir()


class _Job:
    def __init__(self, request: Request, folder: Path) -> None:
        self._request, self._folder, self._scratch = request, folder, folder / "scratch"
        self._transform_dir = folder / "transform"
        self._batch_size = int(os.environ.get(_BATCH_SIZE_VARIABLE, request.batch_size))
        self._runner = Runner(request.beam_args, request.workers)
        self._layout = None if request.feature_spec is None else _schema.declared(request.feature_spec)

    def run(self) -> Transformed:
        request = self._request
        self._read()
        if self._runner.embedded:
            _steps.keep_batches_on_disk(str(self._scratch / "batches"))
        if request.existing:
            shutil.copytree(request.existing, self._transform_dir)
        else:
            self._pass("analysed", [next(iter(request.splits))], self._analyse)
            metadata_io.write_metadata(tft.DatasetMetadata(self._columns.schema), str(self._transform_dir / "metadata"))
            write_json(self._transform_dir / _READING_FILE, _Reading(1, self._gaps))
        output = tft.TFTransformOutput(str(self._transform_dir))
        self._pass("transformed", list(request.splits), lambda pipeline, tally: self._apply(pipeline, tally, output))
        written = {split: self._collect(number, split) for number, split in enumerate(request.splits)}
        return Transformed(
            str(self._transform_dir),
            {split: files for split, (files, _) in written.items()},
            {split: rows for split, (_, rows) in written.items()},
            self._batch_size,
            pickle.dumps(output.transformed_feature_spec()),
        )

    def _read(self) -> None:
        request = self._request
        files: list[_spool.Spooled] = []
        rows, told = 0, time.monotonic()

        def count(more: int) -> None:
            nonlocal rows, told
            rows += more
            if time.monotonic() - told > 1:
                told = time.monotonic()
                _progress(f"read {rows:,} rows")

        for split, paths in request.splits.items():
            for path in paths:
                source = _formats.open_source(path, request.columns, request.separator, _tell)
                files.append(_spool.spool(source, split, self._scratch / f"input-{len(files)}", count))
        self._rows = {split: sum(file.rows for file in files if file.split == split) for split in request.splits}
        analysed, paths = next(iter(request.splits.items()))
        if not request.existing and not self._rows[analysed]:
            raise InputError(f"split {analysed!r} ({paths[0]}) has no rows, so there is nothing to analyse.")
        self._gaps = _stored_gaps(request.existing) or _schema.text_gaps(files)
        if self._layout is None and request.existing and os.path.isdir(os.path.join(request.existing, "metadata")):
            self._layout = _schema.declared(tft.TFTransformOutput(request.existing).raw_metadata)
        self._columns = self._layout or _schema.inferred(files, _tell)
        self._chunks: dict[str, list[_steps.Chunk]] = {split: [] for split in request.splits}
        for file in files:
            spelling, chunks = _schema.check(file, self._columns.columns, self._gaps), self._chunks[file.split]
            chunks += [_steps.Chunk(len(chunks) + at, path, spelling) for at, path in enumerate(file.chunks)]

    def _pass(self, verb: str, splits: list[str], build: Callable[[Any, str], None]) -> None:
        tally, total, last = self._scratch / f"rows-{verb}", sum(self._rows[split] for split in splits), 0
        tally.touch()

        def tick() -> None:
            nonlocal last
            if (done := min(total, sum(map(int, tally.read_text().split())))) != last:
                _progress(f"{verb} {(last := done):,} of {total:,} rows")

        def build_and_offer(pipeline: Any) -> None:
            build(pipeline, str(tally))
            # Only from here on can the batch size be what fills the GPU.
            if (smaller := min(self._batch_size, max(self._rows.values())) // 4) or self._batch_size > 1:
                worker.offer_fallback({_BATCH_SIZE_VARIABLE: str(smaller or 1)}, f"batches of {smaller or 1} rows")

        with tft_beam.Context(str(self._scratch / "beam"), passthrough_keys={_steps.POSITION}):
            self._runner.run(build_and_offer, tick)
        tick()

    def _dataset(self, pipeline: Any, split: str, label: str, tally: str) -> tuple[Any, Any]:
        layout = self._columns
        read = _steps.ReadChunk(layout.columns, self._batch_size, tally)
        batches = pipeline | f"Chunks{label}" >> beam.Create(self._chunks[split]) | f"Read{label}" >> beam.ParDo(read)
        tensors = tensor_representation_util.InferTensorRepresentationsFromMixedSchema(layout.schema)
        return batches, tensor_adapter.TensorAdapterConfig(_steps.arrow_schema(layout.columns), tensors)

    def _analyse(self, pipeline: Any, tally: str) -> None:
        dataset = self._dataset(pipeline, next(iter(self._request.splits)), "", tally)
        transform_fn = dataset | tft_beam.AnalyzeDataset(self._request.preprocessing_fn)
        transform_fn | tft_beam.WriteTransformFn(str(self._transform_dir))

    def _apply(self, pipeline: Any, tally: str, output: Any) -> None:
        transform_fn = pipeline | tft_beam.ReadTransformFn(str(self._transform_dir))
        for number, split in enumerate(self._request.splits):
            drafts = self._scratch / f"output-{number}"
            drafts.mkdir()
            if not self._chunks[split]:
                continue
            inputs = self._dataset(pipeline, split, str(number), tally), transform_fn
            batches, _ = inputs | f"Transform{number}" >> tft_beam.TransformDataset(output_record_batches=True)
            write = _steps.WriteRecords(output.transformed_metadata.schema, str(drafts))
            files = batches | f"Write{number}" >> beam.ParDo(write) | f"Describe{number}" >> beam.Map(json.dumps)
            files | f"List{number}" >> beam.io.WriteToText(str(drafts / "list"))

    def _collect(self, number: int, split: str) -> tuple[list[str], int]:
        lists = (self._scratch / f"output-{number}").glob("list-*")
        written = sorted(json.loads(line) for path in lists for line in path.read_text().splitlines())
        folder = self._folder / "splits" / (split if split.isidentifier() and len(split) < 64 else f"split-{number}")
        folder.mkdir(parents=True)
        files = [str(folder / f"part-{at:05}.tfrecord") for at in range(len(written))]
        for (_, draft, _), file in zip(written, files, strict=True):
            os.rename(draft, file)
        return files, sum(rows for _, _, rows in written)


def _stored_gaps(transform_dir: str | None) -> tuple[str, ...]:
    """New data is read the way that the analysed data was."""
    if transform_dir is None or not (path := Path(transform_dir, _READING_FILE)).exists():
        return ()
    if (stored := from_json(path.read_bytes(), _Reading)) is None:
        raise ValueError(f"{path} is damaged, or is not in format 1; upgrade vacate, or analyse the data again")
    return stored.text_gaps


def _tell(text: str) -> None:
    log.warning("vacate: %s", text)


def _progress(text: str) -> None:
    log.info("vacate: %s", text)
    worker.progress(text)
