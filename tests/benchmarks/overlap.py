"""A CPU map that feeds a GPU map, beside each of them alone: overlap.py sleeps|real. It prints JSON."""

import functools
import json
import sys
import time

import vacate
from support import ROOT

sys.path.append(str(ROOT / "docs/examples"))
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONE_CORE = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # the model's core stands for a GPU


def pause(item, seconds):
    time.sleep(seconds)
    return item


@functools.cache
def tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained(MODEL)


@functools.cache
def model():
    from transformers import AutoModel

    return AutoModel.from_pretrained(MODEL).eval()


def tokenise(texts):
    """All of the text is tokenised, and the model gets the windows with the most different tokens."""
    tokenizer().no_truncation()
    ids = tokenizer().encode(" ".join(texts)).ids
    return sorted((ids[at : at + 64] for at in range(0, len(ids) - 64, 64)), key=lambda one: -len(set(one)))[:8]


def encode(windows):
    import torch

    with torch.inference_mode():
        return model()(torch.tensor(windows)).last_hidden_state.mean(1).numpy()


def timed(node):
    began = time.perf_counter()
    return vacate.run(node).value, time.perf_counter() - began


if __name__ == "__main__":
    if sys.argv[1] == "sleeps":
        items, first, second = range(80), functools.partial(pause, seconds=0.06), functools.partial(pause, seconds=0.1)
    else:
        import embed

        texts = [text for shard in embed.read_shards() for text in shard]
        items, first, second = [texts[at::3] for at in range(3)] * 25, tokenise, encode
    cpu, gpu = vacate.stage(first, gpus=0, env=ONE_CORE), vacate.stage(second, env=ONE_CORE)
    timed(gpu.map.bind(cpu.map.bind(items[:1])))  # starts the templates
    times = {"vacate": [], "the CPU map alone": [], "the GPU map alone": []}
    for _ in range(3):
        made, seconds = timed(cpu.map.bind(items))
        times["the CPU map alone"].append(seconds)
        times["the GPU map alone"].append(timed(gpu.map.bind(made))[1])
        times["vacate"].append(timed(gpu.map.bind(cpu.map.bind(items)))[1])
    print(json.dumps(times))
