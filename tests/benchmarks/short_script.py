"""A whole short script with a real model, timed from outside: short_script.py vacate|plain top|inside"""

import sys

if sys.argv[2] == "top":
    import sentence_transformers  # noqa: F401


def embed(texts):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(texts)


if sys.argv[1] == "vacate":
    import vacate

    embed = vacate.stage(embed)

print(len(embed([f"This is sentence number {number}." for number in range(100)])))
