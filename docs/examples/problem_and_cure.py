"""The failure that vacate prevents, and the same two steps as stages. It needs a GPU, or `make demo-simulated`."""

import multiprocessing

import vacate


def preprocess():
    import tensorflow as tf

    with tf.device("/GPU:0"):
        tf.zeros(10)  # by default, TensorFlow takes nearly the whole GPU for this, and keeps it


def train():
    import tensorflow as tf

    try:
        with tf.device("/GPU:0"):
            tf.zeros(1 << 30)  # 4 GiB
    except (tf.errors.ResourceExhaustedError, tf.errors.InternalError):
        print("  The trainer ran out of GPU memory.", flush=True)
    else:
        print("  The trainer got its 4 GiB.", flush=True)


def in_a_process(function):
    (process := multiprocessing.get_context("spawn").Process(target=function)).start()
    process.join()


def without_vacate():
    preprocess()
    in_a_process(train)


if __name__ == "__main__":
    print("Without vacate: preprocessing has returned, and a trainer starts beside its process.", flush=True)
    in_a_process(without_vacate)
    print("With vacate:", flush=True)
    report = vacate.stage(preprocess).with_report().report
    print(f"  Preprocessing is {report.verdict}. {report.evidence}", flush=True)
    vacate.stage(train)()
