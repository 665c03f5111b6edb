"""A sweep whose first trial fails and keeps the GPU, and its cure. It needs a GPU, or `make demo-pytorch`."""

import multiprocessing

import torch

import vacate


def trial(diverges):
    size = int(0.6 * torch.cuda.get_device_properties(0).total_memory)
    weights = torch.empty(size, dtype=torch.uint8, device="cuda")
    if diverges:
        raise FloatingPointError("the loss is NaN")
    print(f"  The second trial got its {len(weights) / 2**30:.1f} GiB.", flush=True)


def sweep(run):
    failures = []
    for diverges in (True, False):
        try:
            run(diverges)
        except FloatingPointError as error:
            failures.append(error)  # its traceback holds the trial's variables, and so its weights
            torch.cuda.empty_cache()
        except torch.OutOfMemoryError:
            print("  The second trial ran out of GPU memory.", flush=True)


if __name__ == "__main__":
    print("Without vacate: the first trial has failed, and its error is kept for the summary.", flush=True)
    (process := multiprocessing.get_context("spawn").Process(target=sweep, args=[trial])).start()
    process.join()
    print("With vacate, each trial is a stage:", flush=True)
    sweep(vacate.stage(trial))
