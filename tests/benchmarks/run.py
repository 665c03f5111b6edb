"""`make bench`: vacate beside its peers, interleaved in one run. Name sections to run only those."""

import contextlib
import itertools
import json
import os
import platform
import select
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
CHECKOUT = Path(os.environ.get("CHECKOUT") or HERE.parent.parent).resolve()  # such as that of an earlier release
SOURCES = [CHECKOUT / name for name in ("service", "stages", "monitors")]
HEAVY = ["tensorflow", "tensorflow_transform"]
ONCE = [sys.executable, HERE / "loading_once.py"]
OWN_NETWORK = ["unshare", "-rn"]
PEERS = ["spawn", "forkserver", "loky", "pebble", "ray"]


@contextlib.contextmanager
def peer(name, *preload, python=sys.executable, **env):
    """A running peers.py, as a function that gives it a task and waits for the answer."""
    command = [*OWN_NETWORK * (name == "ray"), python, HERE / "peers.py", name, *preload]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | env, text=True, **pipes) as process:
        family = set()

        def ask(task, count=1, pause=0, patience=600):
            print(json.dumps([task, count, pause]), file=process.stdin, flush=True)
            answered = select.select([process.stdout], [], [], patience)[0]
            family.update(psutil.Process(process.pid).children(recursive=True))
            return json.loads(process.stdout.readline()) if answered else None

        ask.process = process
        try:
            yield ask
        finally:
            process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
            process.kill()
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def job(*arguments, program=(sys.executable, HERE / "jobs_to_time.py")):
    """What the job printed, and how long its whole process took."""
    began = time.perf_counter()
    done = subprocess.run([*program, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), time.perf_counter() - began


def show(title, times):
    print(f"\n{title}")
    ours = statistics.median(times["vacate"])
    for name, some in times.items():
        low, middle, high = statistics.quantiles(some, method="inclusive") if len(some) > 1 else some * 3
        ratio = "" if name == "vacate" else f"{middle / ours:8.2f} x vacate's"
        spread = f"quartiles {low * 1000:.2f} to {high * 1000:.2f}, n={len(some)}"
        print(f"  {name:22} {middle * 1000:10.2f} ms  ({spread}) {ratio}", flush=True)


def touch_free_memory():
    """In a virtual machine, the first touch of a free page can cost ten times a later one."""
    return len(b"x" * (6 << 30))


def interleaved(task, names, rounds, count, pause, preload=(), **how):
    times = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        peers = {name: stack.enter_context(peer(name, *preload, **how)) for name in names}
        for ask in peers.values():
            ask(task)
        for _ in range(rounds):
            for name, ask in peers.items():
                time.sleep(1.5 if "ray" in names else 0.2)  # for work that the last peer does ahead of time
                if task == "hand_on":
                    touch_free_memory()
                calls = count if name in ("vacate", "forkserver", "pebble") else 1
                answer = ask(task, calls, pause)
                times[name] += answer["times"][calls > 1 and not pause :]  # the first is not back to back
                peers[name].peak = answer["peak"]
    return times, {name: ask.peak for name, ask in peers.items()}


def warm():
    show(
        "TensorFlow and Transform, one op, 0.2 s apart", interleaved("one_op", ["vacate", *PEERS], 3, 10, 0.2, HEAVY)[0]
    )


def warm_torch():
    names, python = ["vacate", "spawn", "forkserver", "pebble"], os.environ["MODEL_PYTHON"]
    show("PyTorch, one op, 0.2 s apart", interleaved("one_torch_op", names, 3, 10, 0.2, ["torch"], python=python)[0])


def second_call():
    program, times = ["env", "HF_HUB_OFFLINE=1", os.environ["MODEL_PYTHON"], HERE / "loading_once.py"], {}
    job("real_model", "loop", program=program[2:])  # downloads it
    for _, way in itertools.product(range(3), ("vacate", "with a list")):
        times.setdefault(way, []).append(job("second_call", way, program=program)[0])
    show("A second call that loads a transformers model", times)


def back_to_back():
    show("The same, back to back", interleaved("one_op", ["vacate", "forkserver", "pebble"], 5, 13, 0, HEAVY)[0])


def empty():
    show("An empty stage, back to back", interleaved("empty", ["vacate", *PEERS], 5, 41, 0)[0])


def cold():
    times = {"vacate": [], "spawn": []}
    for _ in range(5):
        for name in times:
            with peer(name) as ask:
                answer = ask("one_op")
                times[name].append(answer["set_up"] + answer["times"][0])
    show("The first stage, cold, with the library's import", times)


def hand_on():
    times, peaks = interleaved("hand_on", ["vacate", "forkserver", *PEERS[4:]], 5, 1, 0, ["numpy"])
    show("512 MiB from one stage to the next (forkserver: through pipes)", times)
    print("  the coordinator's peak RAM:", ", ".join(f"{name} {peak >> 20} MiB" for name, peak in peaks.items()))
    touch_free_memory()
    show("The same in vacate alone, and without the run's last wait for the disk", job("hand_on")[0])


def publish():
    print("\nFrom memory released to outputs published")
    for lag in (0.1, 1, 4):
        delays = job("release_to_publish", lag)[0]
        middle, most = statistics.median(delays) * 1000, max(delays) * 1000
        print(f"  after a lag of {lag} s: median {middle:.1f} ms, at most {most:.1f} ms")


def monitoring():
    print("\nMonitoring a running stage:", ", ".join(f"{share:.2%}" for share in job("monitoring")[0]), "of one core")


def flights():
    job("prepare_flights")
    ways = {
        "vacate": ("flights_with_vacate", "csv", "parquet"),
        "vacate, Parquet to Parquet": ("flights_with_vacate", "parquet", "parquet"),
        "vacate, CSV to TFRecords": ("flights_with_vacate",),
        "TFXIO by hand": ("flights_by_hand",),
    }
    times = {name: [] for name in ways}
    for _, name in itertools.product(range(3), ways):
        times[name].append(job(*ways[name])[1])
    show("The flights job from CSV to Parquet, imports included", times)


def streaming():
    print("\nTransform, with analysers in two passes")
    for rows in (200_000, 2_000_000):
        job("write_formats", rows)
        for suffix in ("csv", "parquet", "jsonl", "tfrecord"):
            seconds, peak = job("streaming", suffix, "parquet" if suffix == "parquet" else "tfrecord")[0]
            print(f"  {rows:9,} rows of {suffix}: {seconds:.1f} s, {peak >> 20} MiB", flush=True)


def beam():
    first, theirs, second = (job("beam_map", kind)[0] for kind in ("vacate", "beam", "vacate"))
    show("A map over 1,000,000 small elements", {"vacate": [first, second], "use_subprocess=True": [theirs]})


def inference():
    program, times = ["env", "CUDA_VISIBLE_DEVICES=0", os.environ["MODEL_PYTHON"], HERE / "inference.py"], {}
    job("RunInference", program=program)  # downloads the model
    for _ in range(3):
        for way in ("vacate", "RunInference"):
            (loads, bundles), seconds = job(way, program=["env", "HF_HUB_OFFLINE=1", *program])
            times.setdefault(way, []).append(seconds)
            assert (loads, bundles) == (1, 200)
    show("200 bundles through all-MiniLM-L6-v2 on the CPU, loaded once, from the program's start to its exit", times)


def overlap():
    for kind, python in (("sleeps", sys.executable), ("real", os.environ["MODEL_PYTHON"])):
        program = ["env", "CUDA_VISIBLE_DEVICES=0", python, HERE / "overlap.py"]
        show(f"A CPU map that feeds a GPU map: {kind}", job(kind, program=program)[0])


def on_ray():
    if "ray" not in PEERS:
        return
    program, times = [*OWN_NETWORK, "env", "HF_HUB_OFFLINE=1", os.environ["MODEL_PYTHON"], HERE / "on_ray.py"], {}
    for _, way in itertools.product(range(3), ("vacate", "an actor pool")):
        times.setdefault(way, []).append(job("real_model", way, program=program)[0])
    show("120 shards through all-MiniLM-L6-v2 on Ray", times)
    for count in (10_000, 100_000):
        seconds, memory = job("trivial_map", count, program=program)[0]
        print(
            f"  the driver, for each of {count:7,} items: {seconds * 1000:.2f} ms of CPU, {memory:.0f} bytes",
            flush=True,
        )


def coordinator():
    print("\nThe coordinator, for each node of a chain")
    costs = [job("chain", length)[0] for length in (1_000, 10_000)]
    for length, (seconds, memory) in zip((1_000, 10_000), costs, strict=True):
        print(f"  {length:6,} nodes: {seconds * 1000:.2f} ms, {memory / 1024:.2f} KiB")
    print(f"  ratios: time {costs[1][0] / costs[0][0]:.2f}, memory {costs[1][1] / costs[0][1]:.2f}")


def arguments():
    print("\nA large argument in a graph, which also makes its resume key")
    for name, (direct, in_graph) in job("arguments")[0].items():
        print(f"  {name}: {in_graph:.2f} s, against {direct:.2f} s for a direct call: {in_graph / direct:.2f} x")


def syncing():
    print("\nSyncing to disk")
    for name, (whole, part) in job("syncing")[0].items():
        print(f"  {name}: {part:.2f} s of {whole:.2f} s ({part / whole:.0%})")


def real_model():
    program, times = [os.environ["MODEL_PYTHON"], HERE / "loading_once.py"], {}
    job("real_model", "loop", program=program)  # downloads it
    ways = {
        "vacate": "vacate",
        "with profile=True": "profiled",
        "a plain loop": "loop",
        "ProcessPoolExecutor": "executor",
    }
    for _ in range(5):
        for name, way in (ways | {"a Ray actor": "ray"} if "ray" in PEERS else ways).items():
            offline = [*OWN_NETWORK * (way == "ray"), "env", "HF_HUB_OFFLINE=1", "CUDA_VISIBLE_DEVICES=0", *program]
            times.setdefault(name, []).append(job("real_model", way, program=offline)[1])
    show("40 shards through all-MiniLM-L6-v2 on the CPU, from the program's start to its exit", times)


def short_script():
    program = ["env", "CUDA_VISIBLE_DEVICES=0", os.environ["MODEL_PYTHON"], HERE / "short_script.py"]
    job("plain", "inside", program=program)  # downloads the model
    for place, title in (("inside", "inside the function"), ("top", "at the top of the script")):
        times = {"vacate": [], "plain": []}
        for _, way in itertools.product(range(3), times):
            times[way].append(job(way, place, program=["env", "HF_HUB_OFFLINE=1", *program])[1])
        show(f"A script that embeds 100 sentences, from its start to its exit, with the import {title}", times)


def trivial_map():
    names = {"vacate": "direct", "vacate, in a graph": "graph", "ProcessPoolExecutor(1)": "executor"}
    runs = [{name: job("trivial_map", way, 100_000, program=ONCE)[0] for name, way in names.items()} for _ in range(3)]
    show("A map of 100,000 trivial items", {name: [run[name][0] for run in runs] for name in names})
    for name, way in names.items():
        (_, few_bytes, few_files), (_, ram, files) = job("trivial_map", way, 10_000, program=ONCE)[0], runs[0][name]
        growth = f"{(ram - few_bytes) / 90_000:.0f} bytes of RAM for each item"
        print(f"  {name}: from 10,000 items to 100,000, {growth}, and from {few_files} files to {files}")


def round_trips():
    show("A small call on a session", job("round_trips", 0, program=ONCE)[0])
    show("A small warm call", job("large_global", program=ONCE)[0])
    touch_free_memory()
    show("A call with 64 MiB each way", job("round_trips", 64, program=ONCE)[0])


def give_way():
    print("\nTo a trainer's start, beside an idle warm worker")
    for lag, since in ((0, "its request"), (0.5, "a release that lags by 0.5 s"), (4, "a release that lags by 4 s")):
        delays = job("give_way", lag, program=ONCE)[0]
        print(f"  from {since}: median {statistics.median(delays) * 1000:.0f} ms, at most {max(delays) * 1000:.0f} ms")


def budgets():
    os.environ["VACATE_CACHE_DIR"] = tempfile.mkdtemp(dir=".")
    runs = {"no budget": "none", "auto, first run": "auto", "vacate": "auto", "tuned by hand": "3.5GiB"}
    title = "24 stages of 3 GiB and 2 s on a 16 GiB device; 'vacate' is the second run with 'auto'"
    show(title, {name: [job("shards", budget)[0][0]] for name, budget in runs.items()})
    seconds, again = job("shards", "auto", "10GiB")[0]
    print(f"  with one that needs 10 GiB: all succeeded in {seconds:.1f} s, and {again} ran again")


def floors():
    began = time.perf_counter()
    for _ in range(100):
        os.waitpid(os.fork() or os._exit(0), 0)
    forked, block = time.perf_counter(), b"x" * (64 << 20)
    with tempfile.TemporaryFile(dir=".") as file:
        touch_free_memory()
        written = time.perf_counter()
        file.writelines([block] * 16)
        seconds = time.perf_counter() - written
    print(f"\nFloors: fork, exit and wait {(forked - began) * 10:.1f} ms; writing 1 GiB {seconds:.2f} s")


def survives(name, task):
    """Whether the call returns, with all that it noted dead three seconds later."""
    notes = Path(tempfile.mkdtemp(dir="."), "pids").absolute()
    notes.touch()
    with peer(name, BENCH_PIDS=str(notes)) as ask:
        ask("empty")
        answer = ask(task, patience=6)
        if task == "wait_with_a_daemon":
            ask.process.kill()
        left = []
        for pid in notes.read_text().split():
            with contextlib.suppress(psutil.NoSuchProcess):
                left.append(psutil.Process(int(pid)))
        left = [one for one in psutil.wait_procs(left, 3)[1] if one.status() != psutil.STATUS_ZOMBIE]
        for one in left:
            one.kill()
    if answer is None and task != "wait_with_a_daemon":
        return "hangs"
    return "yes" if not left and (answer is None or (answer["dead"] if task == "empty" else answer["times"])) else "no"


def faults():
    checks = {
        "Worker dead when the call returns": "empty",
        "Its child ended": "leave_a_child",
        "Its detached daemon ended": "leave_a_daemon",
        "Tree ends when the caller is killed": "wait_with_a_daemon",
        "Ends despite a leftover thread": "leave_a_thread",
        "Takes a lambda": "lambda",
    }
    print(f"\n{'':38}" + "".join(f"{name:12}" for name in ["vacate", *PEERS]))
    for text, task in checks.items():
        print(f"{text:38}" + "".join(f"{survives(name, task):12}" for name in ["vacate", *PEERS]), flush=True)


def watching():
    show("A stage that opens 100,000 small files, called directly (vacate) and in a graph", job("many_files")[0])


SECTIONS = [floors, warm, warm_torch, second_call, back_to_back, empty, cold, hand_on, publish, monitoring]
SECTIONS += [flights, streaming, beam, inference, coordinator, arguments, syncing, watching]
SECTIONS += [real_model, short_script, overlap, on_ray, trivial_map, round_trips, give_way, budgets, faults]

if __name__ == "__main__":
    chosen = [section for section in SECTIONS if section.__name__ in sys.argv[1:] or not sys.argv[1:]]
    if len(chosen) < len(sys.argv[1:]) or "SIMGPU_DIR" not in os.environ:
        sys.exit(f"Use: make bench [ONLY='{' '.join(section.__name__ for section in SECTIONS)}']")
    if not shutil.which("unshare") or subprocess.run([*OWN_NETWORK, "true"]).returncode:
        print("Ray is left out, since it cannot be given a network of its own here.")
        PEERS.remove("ray")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, simulated GPU")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.update(TF_FORCE_GPU_ALLOW_GROWTH="true", VACATE_RUNTIME_DIR=f"{folder}/runtime", RAY_TMPDIR=folder)
        os.environ["PYTHONPATH"] += "".join(f":{one}" for one in (HERE, HERE.parent, *SOURCES))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        for section in chosen:
            section()
