"""One way to run a function in a fresh process, as a program: peers.py NAME [PRELOAD]...

It answers each line on stdin with a line of JSON. Each call lasts until its worker is dead.
"""

import json
import os
import shutil
import sys
import time

import work


def is_dead(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


def reply(pipe, function, arguments):
    pipe.send(function(*arguments))


def with_multiprocessing(method, preload):
    import multiprocessing

    context = multiprocessing.get_context(method)
    context.set_forkserver_preload(["peers", "runpy", "pkgutil", "multiprocessing.popen_forkserver", *preload])

    def call(function, *arguments):
        ours, theirs = context.Pipe(duplex=False)
        (process := context.Process(target=reply, args=(theirs, function, arguments))).start()
        theirs.close()
        value = ours.recv()
        process.join()
        return value

    return call, None


def with_loky(_):
    import loky

    def call(function, *arguments):
        with loky.ProcessPoolExecutor(1) as pool:
            return pool.submit(function, *arguments).result()

    return call, None


def with_pebble(preload):
    import multiprocessing

    import pebble

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["peers", "runpy", "pkgutil", "multiprocessing.popen_forkserver", "pebble", *preload]
    )
    return lambda function, *arguments: pebble.concurrent.process(context=context)(function)(*arguments).result(), None


def start_ray(gpus=0):
    # Ray asks cloud metadata addresses whatever its settings say. It has a network of its own with only
    # loopback, which is brought up here, and its API server and accelerator detection are off.
    from support import bring_loopback_up

    bring_loopback_up()
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    ray._private.node.Node.start_api_server = lambda *_, **__: None
    ray._private.accelerators.get_all_accelerator_resource_names = set
    ray.init(
        num_cpus=2,
        num_gpus=gpus,
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=3 << 30,
        _node_ip_address="127.0.0.1",
    )
    return ray


def with_ray(_):
    ray = start_ray()
    remote = ray.remote(max_calls=1)

    def finish(reference):
        pid = ray.get(reference)
        while "BENCH_PIDS" not in os.environ and not is_dead(pid):  # the fault table takes Ray as it comes
            time.sleep(0.001)
        return pid

    def hand_on():
        return finish(remote(work.consume).remote(remote(work.produce).remote()))

    return lambda function: finish(remote(function).remote()), hand_on


def with_vacate(_):
    import vacate

    def hand_on():
        return vacate.run(vacate.stage(work.consume).bind(vacate.stage(work.produce).bind())).value

    return lambda function: vacate.stage(function)(), hand_on


def serve(name, preload):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    began = time.perf_counter()
    call, hand_on = (
        with_multiprocessing(name, preload) if name in ("spawn", "forkserver") else globals()[f"with_{name}"](preload)
    )
    set_up = time.perf_counter() - began
    for line in sys.stdin:
        task, count, pause = json.loads(line)
        times, dead = [], None
        try:
            for _ in range(count):
                time.sleep(pause)
                began = time.perf_counter()
                if task == "hand_on":
                    pid = hand_on() if hand_on else call(work.consume, call(work.produce))
                else:
                    pid = call((lambda: os.getpid()) if task == "lambda" else getattr(work, task))
                times.append(time.perf_counter() - began)
                dead = is_dead(pid)
                shutil.rmtree(".vacate", ignore_errors=True)  # as the others drop their values
        except Exception as error:
            print(f"{name}: {error!r}", file=sys.stderr)
        peak = work.peak_ram()
        print(json.dumps({"times": times, "dead": dead, "set_up": set_up, "peak": peak}), file=answers, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2:])
