"""Choose the Beam runner for a Transform job, and run its pipelines."""

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions

from vacate_stages.frameworks import beam as embedded

from . import remote

_EMBEDDED = ("FnApiRunner", "DirectRunner", "direct")


@functools.cache
def _remember_what_beam_asks_again() -> None:
    """For each of Transform's hundreds of steps, Beam would parse its flags and inspect a DoFn's methods anew."""
    core, known = beam.transforms.core, dict[Any, Any]()
    inspect, view_as = core.get_function_args_defaults, PipelineOptions.view_as

    def arguments_of(function: Any) -> Any:
        if not isinstance(function, MethodType):
            return inspect(function)
        if function.__func__ not in known:
            known[function.__func__] = inspect(function)
        return tuple(map(list, known[function.__func__]))

    def view_of(options: Any, kind: type) -> Any:
        # All views share this dict of values, and keep it alive.
        if (key := (id(options._all_options), kind)) not in known:
            known[key] = view_as(options, kind)
        return known[key]

    core.get_function_args_defaults, PipelineOptions.view_as = arguments_of, view_of


class Runner:
    def __init__(self, beam_args: Sequence[str], workers: int) -> None:
        _remember_what_beam_asks_again()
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
            remote.keep_off_the_gpu(pipeline)
        embedded.run_watched(lambda: pipeline.run().wait_until_finish(), tick)
