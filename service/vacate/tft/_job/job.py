"""One Transform job, inside its worker: read, analyse, then apply."""

import json
import os
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import apache_beam as beam
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam
from tensorflow_transform.saved.saved_transform_io_v2 import SavedModelLoader
from tensorflow_transform.tf_metadata import metadata_io
from tfx_bsl.tfxio import tensor_adapter, tensor_representation_util

from vacate_stages.locating.line_profile import phase
from vacate_stages.process import worker

from ..._events import log
from ..._stage import output_dir
from ..._store import summaries
from .._reading.inputs import InputError
from .._reading.reader import Reader
from .._reading.request import JobArguments
from .._result import python_calls, tables
from .._result.transformed import Transformed, pickled
from . import steps
from .analysers import Analysers
from .runner import Runner

_BATCH_SIZE_VARIABLE = "VACATE_TRANSFORM_BATCH_SIZE"
_ONE_FOR_ONE = (
    "Transform needs one row out for each row in, and the function gets many rows at once. "
    "To leave some out, filter the input first."
)
_SPARSE_ADVICE = (
    "vacate: Transform stores a sparse output as lists of values, without indices. "
    "To keep those, call tft.experimental.annotate_true_sparse_output on it."
)


def run(request: JobArguments) -> Transformed:
    folder = output_dir()
    try:
        return _Job(request, folder).run()
    finally:
        shutil.rmtree(folder / "scratch", ignore_errors=True)
        if not any(folder.iterdir()):
            folder.rmdir()


class _Job:
    def __init__(self, request: JobArguments, folder: Path) -> None:
        self._request, self._folder, self._scratch = request, folder, folder / "scratch"
        self._transform_dir = folder / summaries.FOLDER
        self._batch_size = int(os.environ.get(_BATCH_SIZE_VARIABLE, request.batch_size))
        self._runner = Runner(request.beam_args, request.workers)
        self._rows_read, self._told = 0, time.monotonic()
        if request.existing:
            saved = tft.TFTransformOutput(request.existing).transform_savedmodel_dir
            python_calls.refuse_in_transform(SavedModelLoader(saved), "applied to new data")
        with phase("reading"):
            self._reading = Reader(request, self._scratch, _tell, self._count)

    def run(self) -> Transformed:
        request = self._request
        if self._runner.embedded:
            steps.keep_batches_on_disk(str(self._scratch / "batches"))
        if request.existing:
            shutil.copytree(request.existing, self._transform_dir)
        with phase("analysing"):
            summary = self._analyse(request.preprocessing_fn) if request.preprocessing_fn else None
        with phase("transforming"):
            return self._transform(summary)

    def _transform(self, summary: summaries.Summary | None) -> Transformed:
        request, output = self._request, tft.TFTransformOutput(str(self._transform_dir))
        try:
            self._pass("transformed", request.split_names, lambda pipeline, tally: self._apply(pipeline, tally, output))
        except Exception as error:
            if " indices for feature " in str(error):
                error.add_note(_SPARSE_ADVICE)
            if "Arrays were not all the same length" in str(error):
                error.add_note(f"vacate: preprocessing_fn gave outputs of unequal lengths. {_ONE_FOR_ONE}")
            if counts := re.search(r"batch sizes are different \((\d+) vs\. (\d+)\)", str(error)):
                given = f"{counts[2]} row{'s' * (counts[2] != '1')}"
                raise InputError(f"preprocessing_fn gave {given} for a batch of {counts[1]}. {_ONE_FOR_ONE}") from None
            raise
        written = {split: self._collect(number, split) for number, split in enumerate(request.split_names)}
        if request.output == "parquet":
            paths = [path for files, _ in written.values() for path in files]
            tables.finish_parquet(paths, tables.features_of(output.transformed_metadata.schema))
        summary = summary or summaries.stored_in(self._transform_dir) or summaries.Summary()
        summary.rows, summary.gaps = {split: rows for split, (_, rows) in written.items()}, self._reading.count_gaps()
        summary.store(self._transform_dir)
        return Transformed(
            str(self._transform_dir),
            {split: files for split, (files, _) in written.items()},
            summary.rows,
            self._batch_size,
            pickled(output.transformed_feature_spec()),
        )

    def _count(self, rows: int) -> None:
        self._rows_read += rows
        if time.monotonic() - self._told > 1:
            self._told = time.monotonic()
            _progress(f"read {self._rows_read:,} rows", self._rows_read)

    def _pass(self, verb: str, splits: list[str], build: Callable[[Any, str], None]) -> None:
        tally, total, last = self._scratch / f"rows-{verb}", sum(self._reading.rows[split] for split in splits), 0
        tally.touch()

        def tick() -> None:
            nonlocal last
            if (done := min(total, sum(map(int, tally.read_text().split())))) != last:
                _progress(f"{verb} {(last := done):,} of {total:,} rows", done, total)

        def build_and_offer(pipeline: Any) -> None:
            build(pipeline, str(tally))
            # Only from here on can the batch size be what fills the GPU.
            if (smaller := min(self._batch_size, max(self._reading.rows.values())) // 4) or self._batch_size > 1:
                worker.offer_fallback({_BATCH_SIZE_VARIABLE: str(smaller or 1)}, f"batches of {smaller or 1} rows")

        with tft_beam.Context(str(self._scratch / "beam"), passthrough_keys={steps.POSITION}):
            self._runner.run(build_and_offer, tick)
        tick()

    def _dataset(self, pipeline: Any, split: str, label: str, tally: str) -> tuple[Any, Any]:
        layout = self._reading.layout
        read = steps.ReadChunk(layout.columns, self._batch_size, tally)
        batches = (
            pipeline | f"Chunks{label}" >> beam.Create(self._reading.chunks[split]) | f"Read{label}" >> beam.ParDo(read)
        )
        tensors = tensor_representation_util.InferTensorRepresentationsFromMixedSchema(layout.schema)
        return batches, tensor_adapter.TensorAdapterConfig(steps.arrow_schema(layout.columns), tensors)

    def _analyse(self, function: Callable[..., Any]) -> summaries.Summary:
        split, folder = self._request.split_names[0], self._transform_dir
        analysers = Analysers(function, self._reading.nans, self._scratch / "learned")

        def build(pipeline: Any, tally: str) -> None:
            transform_fn = self._dataset(pipeline, split, "", tally) | tft_beam.AnalyzeDataset(analysers)
            transform_fn | tft_beam.WriteTransformFn(str(folder))
            analysers.attach(pipeline)

        self._pass("analysed", [split], build)
        metadata_io.write_metadata(tft.DatasetMetadata(self._reading.layout.schema), str(folder / "metadata"))
        self._reading.recipe.store(folder)
        learned, vocabularies = analysers.learned(folder)
        return summaries.Summary(learned=learned, vocabularies=vocabularies)

    def _apply(self, pipeline: Any, tally: str, output: Any) -> None:
        transform_fn = pipeline | tft_beam.ReadTransformFn(str(self._transform_dir))
        for number, split in enumerate(self._request.split_names):
            drafts = self._scratch / f"output-{number}"
            drafts.mkdir()
            if not self._reading.chunks[split]:
                continue
            inputs = self._dataset(pipeline, split, str(number), tally), transform_fn
            batches, _ = inputs | f"Transform{number}" >> tft_beam.TransformDataset(output_record_batches=True)
            # For record batches, Transform leaves out its check that a sparse output's indices can be stored.
            batches.producer.transform.kwargs["validate_varlen_sparse_values"] = True
            write = steps.WriteFiles(output.transformed_metadata.schema, str(drafts), self._request.output)
            files = batches | f"Write{number}" >> beam.ParDo(write) | f"Describe{number}" >> beam.Map(json.dumps)
            files | f"List{number}" >> beam.io.WriteToText(str(drafts / "list"))

    def _collect(self, number: int, split: str) -> tuple[list[str], int]:
        lists = (self._scratch / f"output-{number}").glob("list-*")
        written = sorted(json.loads(line) for path in lists for line in path.read_text().splitlines())
        folder = self._folder / "splits" / (split if split.isidentifier() and len(split) < 64 else f"split-{number}")
        folder.mkdir(parents=True)
        count = len(written) or self._request.output == "parquet"  # an empty one still has the columns
        files = [str(folder / f"part-{at:05}.{self._request.output}") for at in range(count)]
        for (_, draft, _), file in zip(written, files, strict=False):
            os.rename(draft, file)
        return files, sum(rows for _, _, rows in written)


def _tell(text: str) -> None:
    log.warning("vacate: %s", text)


def _progress(text: str, done: int, total: int | None = None) -> None:
    log.info("vacate: %s", text)
    worker.progress(text, done, total)
