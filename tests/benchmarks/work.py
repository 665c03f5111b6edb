"""What the peers are asked to run. Workers import this, so it stays light."""

import os
import subprocess
import threading


def empty():
    return os.getpid()


def nothing(_):
    return None


def increment(value):
    return value + 1


def one_op():
    import tensorflow as tf
    import tensorflow_transform as tft

    assert tft.scale_to_z_score and (tf.constant(1) + 1).shape == ()
    return os.getpid()


def one_torch_op():
    import torch

    assert (torch.ones(1) + 1).shape == (1,)
    return os.getpid()


def produce():
    import numpy as np

    return np.ones(1 << 26)


def consume(rows):
    assert rows.sum() == 1 << 26
    return os.getpid()


def peak_ram():
    """Not getrusage, whose figure is inherited from the process that started this one."""
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith("VmHWM"))


def _note(pid):
    with open(os.environ["BENCH_PIDS"], "a") as file:
        print(pid, file=file)


def leave_a_child():
    _note(subprocess.Popen(["sleep", "60"], stdout=subprocess.DEVNULL).pid)
    return os.getpid()


def leave_a_daemon():
    _note(int(subprocess.check_output("setsid sleep 60 >/dev/null 2>&1 & echo $!", shell=True)))
    return os.getpid()


def leave_a_thread():
    threading.Thread(target=threading.Event().wait, args=(60,), daemon=False).start()
    _note(os.getpid())
    return os.getpid()


def wait_with_a_daemon():
    leave_a_daemon()
    _note(os.getpid())
    threading.Event().wait(60)
