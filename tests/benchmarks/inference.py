"""A real model over 200 small bundles. Prints its loads and bundles: inference.py vacate|RunInference"""

import json
import sys

import apache_beam as beam
from apache_beam.ml.inference import base

from support import ROOT

sys.path += [str(ROOT / "docs/examples"), str(ROOT / "tests/beam")]
BUNDLES, ROWS = 200, 4


class Embedder(base.ModelHandler):
    def load_model(self):
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")

    def run_inference(self, batch, model, inference_args=None):
        return list(map(base.PredictionResult, batch, model.encode(list(batch))))


class CountBundles(beam.DoFn):
    def start_bundle(self):
        self.rows = 0

    def process(self, _):
        self.rows += 1

    def finish_bundle(self):
        beam.metrics.Metrics.counter("benchmark", "bundles").inc(self.rows > 0)


def main(way):
    from embed import read_shards

    from pipelines import small_bundles

    texts, handler = (
        [text for shard in read_shards() for text in shard],
        Embedder(min_batch_size=ROWS, max_batch_size=ROWS),
    )
    step = base.RunInference(handler)
    if way == "vacate":
        from vacate.beam import IsolatedRunInference

        step = IsolatedRunInference(handler).options(keep_warm=60, gpu_memory="2GiB")
    pipeline = beam.Pipeline("FnApiRunner")
    rows = small_bundles(pipeline, BUNDLES) | beam.FlatMap(
        lambda at: [texts[(ROWS * at + row) % len(texts)] for row in range(ROWS)]
    )
    rows | step | beam.ParDo(CountBundles())
    found = {one.key.metric.name: one.committed for some in pipeline.run().metrics().query().values() for one in some}
    assert found["num_inferences"] == BUNDLES * ROWS
    return found["load_model_latency_milli_secs"].count, found["bundles"]


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1])), flush=True)
