"""Real TFX on the simulated driver. `make test-tfx` builds the environment."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import TypedDict

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.options.pipeline_options import StandardOptions
from ml_metadata.proto.metadata_store_pb2 import Execution
from tfx.dsl.components.base import base_executor, executor_spec
from tfx.dsl.components.common.resolver import Resolver
from tfx.dsl.experimental import latest_artifacts_resolver
from tfx.orchestration.beam.beam_dag_runner import BeamDagRunner
from tfx.orchestration.metadata import Metadata
from tfx.types import standard_artifacts

import simgpu
import vacate
from simgpu import GiB
from support import CONTEXT, ROOT, hold, notebook, python, write
from tfx import v1 as tfx
from vacate.tfx import isolate

EXAMPLES = str(ROOT / "docs/examples")
Parameter, OutputArtifact = tfx.dsl.components.Parameter, tfx.dsl.components.OutputArtifact
InputArtifact = tfx.dsl.components.InputArtifact


class Pid(TypedDict):
    pid: int


@tfx.dsl.components.component
def Produce(model: OutputArtifact[standard_artifacts.Model], ending: Parameter[str] = "None") -> Pid:
    Path(model.uri, "weights").write_text("costly")
    model.set_string_custom_property("caps", os.environ.get("VACATE_GPU_CAPS", ""))
    hold("1GiB")
    eval(ending)
    return {"pid": os.getpid()}


@tfx.dsl.components.component
def Consume(model: InputArtifact[standard_artifacts.Model], pid: int):
    seen = {"used": simgpu.Ledger().used(), "producer": pid, "pid": os.getpid()}
    seen |= {"its caps": model.get_string_custom_property("caps"), "my caps": os.environ.get("VACATE_GPU_CAPS", "")}
    Path("seen").write_text(json.dumps(seen))


def pipeline_of(*components, name="test", **options):
    config = tfx.orchestration.metadata.sqlite_metadata_connection_config(os.path.abspath("metadata.db"))
    return tfx.dsl.Pipeline(name, os.path.abspath("root"), config, list(components), enable_cache=True, **options)


def pair(ending="None"):
    producer = Produce(ending=ending)
    return producer, Consume(model=producer.outputs["model"], pid=producer.outputs["pid"])


def run(pipeline):
    tfx.orchestration.LocalDagRunner().run(pipeline)


def stored(what="executions", path="metadata.db"):
    with Metadata(tfx.orchestration.metadata.sqlite_metadata_connection_config(os.path.abspath(path))) as metadata:
        return getattr(metadata.store, f"get_{what}")()


def kept_reports():
    lines = [
        line for file in sorted(Path(".vacate/runs").glob("*/reports.jsonl")) for line in file.read_text().splitlines()
    ]
    return [(entry["report"]["stage"], entry["report"]["status"], entry["inputs"]) for entry in map(json.loads, lines)]


@pytest.mark.parametrize("runner", [tfx.orchestration.LocalDagRunner, BeamDagRunner])
def test_a_consumer_starts_only_after_release_with_values_properties_and_its_own_options(gpu, monkeypatch, runner):
    monkeypatch.setattr(StandardOptions, "DEFAULT_RUNNER", "FnApiRunner")
    gpu.set(release_lag_ms=300)
    producer, consumer = pair()
    runner().run(isolate(pipeline_of(isolate(producer, gpu_memory="3GiB"), consumer), gpu_memory="2GiB"))

    seen = json.loads(Path("seen").read_text())
    assert seen["used"] == 0 and len({seen["producer"], seen["pid"], os.getpid()}) == 3
    assert f":{3 * GiB}:" in seen["its caps"] and f":{2 * GiB}:" in seen["my caps"]
    properties = stored()[0].custom_properties
    assert (properties["vacate_verdict"].string_value, properties["vacate_gpu_peak_bytes"].int_value) == (
        "released",
        GiB + CONTEXT,
    )
    assert kept_reports() == [("Produce", "succeeded", []), ("Consume", "succeeded", [0])]


def test_the_cache_hits_whatever_the_memory_options(gpu):
    run(isolate(pipeline_of(*pair()), gpu_memory="2GiB"))
    run(isolate(pipeline_of(*pair()), gpu_memory="4GiB", timeout=99))
    assert [one.last_known_state for one in stored()] == [Execution.COMPLETE] * 2 + [Execution.CACHED] * 2


@tfx.dsl.components.component
def Note():
    Path("pid").write_text(str(os.getpid()))


class Custom(base_executor.BaseExecutor):
    def Do(self, input_dict, output_dict, exec_properties):
        Path("custom").write_text(
            json.dumps([os.getpid(), self._context.pipeline_node.node_info.id, self._extra_flags[:1]])
        )


def test_a_custom_executor_works_and_other_pipelines_are_left_alone():
    custom = Note().with_id("custom")
    custom.executor_spec = executor_spec.ExecutorClassSpec(Custom)
    custom.executor_spec.add_extra_flags(["--mine"])
    plain, isolated = pipeline_of(Note(), name="plain"), isolate(pipeline_of(Note(), custom))
    run(isolated)
    pid, node, flags = json.loads(Path("custom").read_text())
    assert os.getpid() not in (pid, int(Path("pid").read_text())) and (node, flags) == ("custom", ["--mine"])
    run(plain)
    assert int(Path("pid").read_text()) == os.getpid()


@pytest.mark.parametrize(
    ("ending", "options", "error"),
    [
        ("os._exit(3)", {}, vacate.StageCrashedError),
        ("__import__('support').forever()", {"timeout": 1}, vacate.StageTimeoutError),
        ("hold('3GiB')", {"gpu_memory": "2GiB"}, vacate.MemoryLimitError),
        ("1 / 0", {}, ZeroDivisionError),
        ("simgpu.Ledger().set(leak_bytes='all')", {"release_timeout": 0.1}, vacate.MemoryNotReleasedError),
    ],
)
def test_a_failure_is_recorded_with_our_message_and_publishes_nothing(gpu, ending, options, error):
    with pytest.raises(error) as caught:
        run(isolate(pipeline_of(*pair(ending)), **options))
    (execution,) = stored()
    message = json.loads(execution.custom_properties["__execution_result__"].string_value)["resultMessage"]
    assert execution.last_known_state == Execution.FAILED and message == f"{error.__name__}: {caught.value}"
    assert stored("artifacts") == [] and not Path("seen").exists() and "vacate_verdict" in execution.custom_properties
    kept = re.findall(r"(/\S+/model/\S+-withheld)", message)
    assert [Path(folder, "weights").read_text() for folder in kept] == ["costly"] * (
        error is vacate.MemoryNotReleasedError
    )


def test_a_retry_publishes_nothing_of_the_attempt_that_crashed(gpu):
    crash_once = "os.path.exists('once') or [os.mkdir('once'), Path(model.uri, 'partial').touch(), os._exit(1)]"
    run(isolate(pipeline_of(Produce(ending=crash_once)), retries=1))
    assert [path.name for path in Path("root/Produce/model").glob("*/*")] == ["weights"] and Path("once").exists()


def test_what_cannot_be_isolated_is_refused_by_name_and_nodes_without_executors_are_passed_over():
    importer = tfx.dsl.Importer("somewhere", standard_artifacts.Model).with_id("importer")
    channel = tfx.dsl.Channel(type=standard_artifacts.Model)
    resolver = Resolver(latest_artifacts_resolver.LatestArtifactsResolver, model=channel).with_id("resolver")
    note, boxed = Note(), Note().with_id("boxed")
    boxed.executor_spec = executor_spec.ExecutorContainerSpec("image")
    before = note.executor_spec
    for target, name in ((importer, "importer"), (pipeline_of(note, boxed), "boxed"), (Note, "an instance")):
        with pytest.raises(TypeError, match=name):
            isolate(target)
    with pytest.raises(ValueError, match="gpu_memory"):
        isolate(note, gpu_memory=4)
    assert note.executor_spec is before
    run(isolate(pipeline_of(importer, resolver, Note().with_id("last"))))
    assert kept_reports() == [("last", "succeeded", [])]


@tfx.dsl.components.component(use_beam=True)
def Spread(beam_pipeline: tfx.dsl.components.BeamComponentParameter[beam.Pipeline] = None):
    with beam_pipeline as pipeline:
        caps = pipeline | beam.Create(range(4)) | beam.Map(lambda _: os.environ["VACATE_GPU_CAPS"].split(":")[1])
        caps | beam.io.WriteToText(os.path.abspath("caps"))


def test_beams_worker_processes_share_the_budget(gpu):
    flags = ["--runner=FnApiRunner", "--sdk_container_image=unused", "--direct_running_mode=multi_processing"]
    spread = isolate(Spread(), gpu_memory="6GiB").with_beam_pipeline_args(["--direct_num_workers=2"])
    run(pipeline_of(spread, beam_pipeline_args=flags))
    assert [line for path in Path().glob("caps-*") for line in path.read_text().split()] == [str(2 * GiB)] * 4


def test_a_notebooks_components_run_isolated_with_cache_records_and_failures(gpu):
    with notebook() as cell:
        cell(f"""
import os, typing, simgpu, vacate
from tfx import v1 as tfx
from tfx.orchestration.experimental.interactive.interactive_context import InteractiveContext
context = InteractiveContext(pipeline_root={os.getcwd()!r})

@tfx.dsl.components.component
def Fit(model: tfx.dsl.components.OutputArtifact[tfx.types.standard_artifacts.Model],
        size: tfx.dsl.components.Parameter[str]) -> typing.TypedDict("Out", pid=int):
    simgpu.allocate(size)
    model.set_int_custom_property("pid", os.getpid())
    return {{"pid": os.getpid()}}

def fit(size, budget):
    context.run(component := vacate.tfx.isolate(Fit(size=size), gpu_memory=budget))
    pid = component.outputs["model"].get()[0].get_int_custom_property("pid")
    print("isolated:", pid != os.getpid(), pid == component.outputs["pid"].get()[0].read())
""")
        assert "isolated: True True" in cell("fit('1GiB', '2GiB')")
        assert "isolated: True True" in cell("fit('1GiB', '3GiB')") and len(gpu.events("context")) == 1
        assert "MemoryLimitError" in cell("fit('3GiB', '2GiB')")
    states = [one.last_known_state for one in stored(path="metadata.sqlite")]
    verdicts = [
        one.custom_properties["vacate_verdict"].string_value
        for one in stored("contexts", "metadata.sqlite")
        if one.type == "vacate_report"
    ]
    assert (states[-1], verdicts, gpu.used()) == (Execution.FAILED, ["released"] * 2, 0)


MODULE = f"""
    import os, sys, simgpu, tensorflow as tf
    sys.path.append({EXAMPLES!r})
    import tfx_flights

    def preprocessing_fn(inputs):
        with tf.device("/CPU:0"):  # kernels on the simulated GPU compute nothing
            return tfx_flights.preprocessing_fn(inputs)

    def run_fn(args):
        os.makedirs(args.serving_model_dir)
        with open(os.path.join(args.serving_model_dir, "found"), "w") as file:
            print(simgpu.Ledger().used(), file=file)
"""


def test_the_plain_trainer_finds_the_device_full_and_the_isolated_one_at_baseline_with_equal_examples(gpu):
    module = os.path.abspath(write("code/module.py", MODULE))
    script = """
        import os, sys, pathlib, simgpu, vacate
        sys.path.append({examples!r})
        from tfx_flights import make_pipeline, tf, tfx, write_flights

        @tfx.dsl.components.component
        def FromMain():
            print("pid of FromMain:", os.getpid())

        data = write_flights(pathlib.Path("data").absolute(), every=300)
        pipeline = make_pipeline(pathlib.Path({name!r}).absolute(), data, {module!r})
        pipeline.components = [*pipeline.components, FromMain()]
        tfx.orchestration.LocalDagRunner().run({wrap}(pipeline))
        users = [event.pid for event in simgpu.Ledger().events()]
        print("orchestrator:", os.getpid(), os.getpid() in users, flush=True)
        os._exit(0)
    """
    found, examples = {}, {}
    for name, wrap in {"plain": "", "isolated": "vacate.tfx.isolate"}.items():
        printed = python(script.format(examples=EXAMPLES, name=name, module=module, wrap=wrap))
        pid, used_cuda = re.search(r"orchestrator: (\d+) (\w+)", printed).groups()
        assert (f"FromMain: {pid}" in printed, used_cuda) == ((True, "True") if name == "plain" else (False, "False"))
        found[name] = int(next(Path(name).glob("Trainer/model/*/*/found")).read_text())
        examples[name] = vacate.stage(read_examples, gpus=0)(
            sorted(Path(name).glob("Transform/transformed_examples/*/*/*"))
        )
    assert found["plain"] > 14 * GiB and found["isolated"] == 0
    # Beam shuffles the rows, so a mean can differ in its last bit from run to run.
    np.testing.assert_allclose(examples["isolated"], examples["plain"], rtol=0, atol=1e-5)
    assert len(examples["plain"]) > 1000


def read_examples(files):
    import tensorflow as tf

    records = tf.data.TFRecordDataset(list(map(str, files)), "GZIP").as_numpy_iterator()
    rows = (sorted(tf.train.Example.FromString(record).features.feature.items()) for record in records)
    return sorted([value for _, one in row for value in (*one.int64_list.value, *one.float_list.value)] for row in rows)


def test_the_example_trains_a_model():
    done = subprocess.run([sys.executable, f"{EXAMPLES}/tfx_flights.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"held-out flights: (\S+)", done.stdout)[1]) > 0.87
    assert [status for _, status, _ in kept_reports()] == ["succeeded"] * 5


def test_each_component_learns_a_budget_of_its_own(gpu):
    seen = []
    for _ in range(2):
        pipeline = pipeline_of(*pair())
        pipeline.enable_cache = False
        run(isolate(pipeline, gpu_memory="auto"))
        seen.append(json.loads(Path("seen").read_text()))
    assert seen[0]["its caps"] == seen[0]["my caps"] == ""
    assert [int(seen[1][name].split(":")[1]) >> 20 for name in ("its caps", "my caps")] == [1584, 256]


ONE_NODE = """
    import sys
    from google.protobuf import json_format
    from tfx.orchestration import metadata
    from tfx.orchestration.local import runner_utils
    from tfx.orchestration.portable import launcher, runtime_parameter_utils
    from tfx.proto.orchestration import pipeline_pb2
    sys.path.append({tests!r})
    compiled = json_format.Parse(open("pipeline.json").read(), pipeline_pb2.Pipeline())
    runtime_parameter_utils.substitute_runtime_parameter(compiled, {{"pipeline-run-id": "one"}})
    node, config = compiled.nodes[{at}].pipeline_node, runner_utils.extract_local_deployment_config(compiled)
    launcher.Launcher(
        node,
        metadata.Metadata(metadata.sqlite_metadata_connection_config("metadata.db")),
        compiled.pipeline_info,
        compiled.runtime_spec,
        runner_utils.extract_executor_spec(config, node.node_info.id),
    ).launch()
"""


def test_each_node_of_a_compiled_pipeline_runs_isolated_in_a_fresh_process_with_its_options(gpu):
    from google.protobuf import json_format
    from tfx.dsl.compiler.compiler import Compiler

    producer, consumer = pair()
    isolate(producer, gpu_memory="3GiB", env={"TOKEN": "hunter2"})
    pipeline = isolate(pipeline_of(producer, consumer), gpu_memory="2GiB")
    write("pipeline.json", json_format.MessageToJson(Compiler().compile(pipeline)))
    for at in range(2):
        python(ONE_NODE.format(at=at, tests=str(Path(__file__).parent)))
    seen = json.loads(Path("seen").read_text())
    assert [int(seen[name].split(":")[1]) for name in ("its caps", "my caps")] == [3 * GiB, 2 * GiB]
    assert [one.custom_properties["vacate_verdict"].string_value for one in stored()] == ["released"] * 2
    assert b"hunter2" not in Path("metadata.db").read_bytes()


def test_the_manuals_example_runs(gpu):
    (code,) = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/tfx.md").read_text())
    assert "in a worker" in python(code)


def test_kubeflows_runner_is_refused_with_the_reason():
    from tfx.orchestration.kubeflow.v2.kubeflow_v2_dag_runner import KubeflowV2DagRunner, KubeflowV2DagRunnerConfig

    runner = KubeflowV2DagRunner(KubeflowV2DagRunnerConfig(default_image="ours"))
    with pytest.raises(vacate.StageError, match=r"has a pod of its own.*Leave out vacate\.tfx\.isolate"):
        runner.run(isolate(pipeline_of(*pair())), write_out=False)
