"""Choose the Beam runner for a Transform job, and run its pipelines."""

from collections.abc import Callable, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions

from vacate_stages.frameworks import beam as embedded

from . import _remote

_EMBEDDED = ("FnApiRunner", "DirectRunner", "direct")


class Runner:
    def __init__(self, beam_args: Sequence[str], workers: int) -> None:
        self._args = list(beam_args)
        # Beam's default runner, and DirectRunner too, would download a binary.
        self.embedded = (PipelineOptions(self._args).view_as(StandardOptions).runner or "FnApiRunner") in _EMBEDDED
        if not self.embedded:
            if workers > 1:
                raise ValueError("workers is for the embedded runner; set another runner's parallelism in beam_args")
            return
        self._args.append("--runner=apache_beam.runners.portability.fn_api_runner.FnApiRunner")
        if workers > 1:
            self._args += ["--direct_running_mode=multi_processing", f"--direct_num_workers={workers}"]
        embedded.prepare(self._args)

    def run(self, build: Callable[[Any], None], tick: Callable[[], None]) -> None:
        pipeline = beam.Pipeline(options=PipelineOptions(self._args))
        build(pipeline)
        if not self.embedded:
            _remote.keep_off_the_gpu(pipeline)
        embedded.run_watched(lambda: pipeline.run().wait_until_finish(), tick)
