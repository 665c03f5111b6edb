"""Run a pipeline and collect what it gives, and a source of many small bundles."""

import collections
import uuid
from pathlib import Path

import apache_beam as beam
from apache_beam.io import restriction_trackers as ranges
from apache_beam.options.pipeline_options import PipelineOptions


def run(build, *flags):
    """Run a pipeline. Gives each output's elements with their timestamps, windows and panes, and the metrics."""
    pipeline, folder = beam.Pipeline("FnApiRunner", PipelineOptions(list(flags))), Path(uuid.uuid4().hex).absolute()
    folder.mkdir()

    def keep(element, tag, at=beam.DoFn.TimestampParam, within=beam.DoFn.WindowParam, pane=beam.DoFn.PaneInfoParam):
        with open(folder / tag, "a") as file:
            print(repr((element, at, within, pane)), file=file)

    outputs = build(pipeline)
    for tag, output in outputs.items() if isinstance(outputs, dict) else [("main", outputs)]:
        output | f"keep {tag}" >> beam.Map(keep, tag)
    metrics = collections.defaultdict(dict)
    for results in pipeline.run().metrics().query().values():
        for one in results:
            metrics[one.key.metric.namespace][one.key.metric.name] = one.committed
    return {path.name: sorted(path.read_text().splitlines()) for path in folder.iterdir()}, metrics


def values(outputs):
    return sorted(eval(line.split(", Timestamp")[0][1:]) for line in outputs.get("main", ()))


class Counting(beam.RestrictionProvider):
    def initial_restriction(self, count):
        return ranges.OffsetRange(0, count)

    def create_tracker(self, restriction):
        return ranges.OffsetRestrictionTracker(restriction)

    def restriction_size(self, count, restriction):
        return restriction.size()


class OneToABundle(beam.DoFn):
    """For a count, the numbers below it. The runner ends its bundle after each."""

    def process(self, count, tracker=beam.DoFn.RestrictionParam(Counting())):  # noqa: B008
        if tracker.try_claim(number := tracker.current_restriction().start):
            yield number
            if number + 1 < count:
                tracker.defer_remainder()


def small_bundles(pipeline, count):
    return pipeline | "count" >> beam.Create([count]) | beam.ParDo(OneToABundle())
