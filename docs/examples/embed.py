"""Embed real text with a real model that is loaded once, and then search it.

    pip install sentence-transformers
    python docs/examples/embed.py "How do I catch an error?"

The text is Python's own language reference, which comes with Python. The model is downloaded from Hugging Face
on first use. Without a GPU, it runs on the CPU.
"""

import functools
import sys
from pydoc_data.topics import topics

import numpy as np

import vacate

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SHARDS = 40


@functools.cache
def model():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL)


@vacate.stage(gpu_memory="2GiB")
def embed(texts):
    return model().encode(texts, normalize_embeddings=True)


def read_shards():
    paragraphs = (" ".join(one.split()) for text in topics.values() for one in text.split("\n\n"))
    prose = list(dict.fromkeys(one for one in paragraphs if len(one) > 200 and one.endswith(".")))
    return [prose[number::SHARDS] for number in range(SHARDS)]


def main(questions):
    shards = read_shards()
    result = embed.map.with_report(shards)  # one worker takes all the shards, and is gone when this returns
    texts, vectors = [text for shard in shards for text in shard], np.concatenate(result.value)
    print(f"Embedded {len(texts)} paragraphs in {len(shards)} shards; the verdict is {result.report.verdict}.")

    ask = embed.options(keep_warm=60)  # the model stays loaded until another stage needs its room
    for question in questions:
        print(f"\n{question}\n  {texts[np.argmax(vectors @ ask([question])[0])]}")
    vacate.release()


if __name__ == "__main__":
    main(sys.argv[1:] or ["How do I catch an error?", "What is a decorator?"])
