"""Programs that use the GPU beside a stage: strangers.py KIND SEED. It prints a line once it is at work."""

import contextlib
import os
import random
import subprocess
import sys
import time

import simgpu
from simgpu import MiB


def grows(chance):
    """A trainer that takes 100 MiB more each second."""
    step = chance.choice([10, 20, 50, 100])
    while True:
        simgpu.allocate(step * MiB)
        yield step / 100


def shrinks(chance):
    step = chance.choice([10, 20, 50, 100])
    for address in [simgpu.allocate(step * MiB) for _ in range(1000 // step)]:
        yield step / 100
        simgpu.free(address)


def wobbles(chance):
    """A desktop, whose use moves within 300 MiB."""
    held = []
    simgpu.use_device()
    while True:
        if held and (len(held) == 3 or chance.random() < 0.5):
            simgpu.free(held.pop(chance.randrange(len(held))))
        else:
            held.append(simgpu.allocate(2 * chance.randint(5, 50) * MiB))
        yield chance.uniform(0.05, 0.3)


def jobs(chance):
    """Jobs of 1 GiB that come and go."""
    while True:
        seconds = chance.uniform(0.1, 0.6)
        if (pid := os.fork()) == 0:
            address = simgpu.allocate("1GiB")
            time.sleep(seconds)
            simgpu.free(address) if chance.random() < 0.3 else None
            os._exit(0)
        yield 0
        os.waitpid(pid, 0)
        yield chance.uniform(0.05, 0.4)


KINDS = {kind.__name__: kind for kind in (grows, shrinks, wobbles, jobs)}


@contextlib.contextmanager
def running(kind, seed=0, listed=False):
    env = os.environ | {"SIMGPU_CLIENT_KIND": "compute" if listed else "unlisted"}
    with subprocess.Popen([sys.executable, __file__, kind, str(seed)], env=env, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


if __name__ == "__main__":
    for number, pause in enumerate(KINDS[sys.argv[1]](random.Random(sys.argv[2]))):
        if not number:
            print("at work", flush=True)
        time.sleep(pause)
    time.sleep(600)
