"""Label reviews with a served language model, then fine-tune a small classifier on those labels, on two ranks.

    pip install datasets "transformers[serving]"
    vacate run docs/examples/label_and_tune.py --resume

The server's memory is back before the training starts. With --resume, a change to the training does not label again.
For vLLM, change SERVER to ["vllm", "serve", TEACHER, "--host", "127.0.0.1", "--port", "{port}"].
"""

import itertools
import json
import sys
import urllib.request
from pathlib import Path

import datasets

import vacate

TEACHER, STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
SERVER = [Path(sys.executable).with_name("transformers"), "serve", TEACHER, "--host", "127.0.0.1", "--port", "{port}"]
SERVER += ["--dtype", "float32"]  # most CPUs are slow at the model's own bfloat16
SHOTS = {"I loved this book.": "positive", "What an awful hotel.": "negative"}
SHOTS |= {"The service was bad.": "negative", "The view was great.": "positive"}
RANKS = 2


@vacate.stage(gpus=0)
def reviews() -> datasets.Dataset:
    """Put your own texts here."""
    pairs = itertools.product(["food", "film"], ["wonderful", "terrible", "excellent", "awful"])
    return datasets.Dataset.from_dict({"text": [f"The {thing} was {word}." for thing, word in pairs]})


def is_positive(url: str, text: str) -> bool:
    shots = "".join(f"Review: {review}\nSentiment: {label}\n\n" for review, label in SHOTS.items())
    body = {"model": TEACHER, "prompt": f"{shots}Review: {text}\nSentiment:", "max_tokens": 1, "temperature": 0}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return "positive" in json.load(answer)["choices"][0]["text"]


@vacate.stage
def label(rows: datasets.Dataset) -> datasets.Dataset:
    with vacate.server(SERVER, ready="/health", timeout=600) as server:
        return rows.add_column("label", [int(is_positive(server.url, text)) for text in rows["text"]])


def one_rank(rank: int, rows: datasets.Dataset, folder: Path) -> None:
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", world_size=RANKS, rank=rank)
    torch.manual_seed(0)
    device = f"cuda:{rank % torch.cuda.device_count()}" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(STUDENT)
    model = AutoModelForSequenceClassification.from_pretrained(STUDENT, num_labels=2).to(device)
    shared, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), 2e-4)
    mine = rows.shard(RANKS, rank)[:]
    batch = tokenizer(mine["text"], padding=True, return_tensors="pt").to(device)
    for _ in range(8):
        optimizer.zero_grad()
        shared(**batch, labels=torch.tensor(mine["label"], device=device)).loss.backward()
        optimizer.step()
    if rank == 0:
        model.save_pretrained(folder / "model")
        tokenizer.save_pretrained(folder / "model")
    torch.distributed.destroy_process_group()


@vacate.stage(env={"GLOO_SOCKET_IFNAME": "lo"})  # with gpus=2, each rank has a GPU of its own
def tune(rows: datasets.Dataset) -> Path:
    import torch

    torch.multiprocessing.spawn(one_rank, (rows, vacate.output_dir()), nprocs=RANKS)
    return vacate.output_dir() / "model"


pipeline = tune.bind(label.bind(reviews.bind()))

if __name__ == "__main__":
    print(vacate.run(pipeline, resume=True).value)
