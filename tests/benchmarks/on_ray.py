"""Maps with executor="ray", each in a process and a network of its own: on_ray.py NAME ARGUMENT. It prints JSON."""

import json
import os
import sys
import time

import peers
import work

import vacate
from support import ROOT

sys.path.append(str(ROOT / "docs/examples"))
os.environ["PYTHONPATH"] += f":{ROOT / 'docs/examples'}"
ROUNDS = 3  # over the shards, so that the work outweighs the start of Ray


class Encoder:
    def encode(self, shard):
        import embed

        return embed.embed.__wrapped__(shard)


def real_model(way):
    """From the start of the map to its values. vacate's includes the verdict."""
    import embed

    ray, shards = peers.start_ray(gpus=1), embed.read_shards() * ROUNDS
    began = time.perf_counter()
    if way == "vacate":
        vectors = embed.embed.map(shards, executor="ray")
    else:
        pool = ray.util.ActorPool([ray.remote(num_gpus=1)(Encoder).remote()])
        vectors = list(pool.map(lambda actor, shard: actor.encode.remote(shard), shards))
    assert len(vectors) == len(shards)
    return time.perf_counter() - began


def trivial_map(count):
    """The driver's own seconds and bytes for each item."""
    peers.start_ray(gpus=1)
    stage = vacate.stage(work.nothing)
    stage.map([0], executor="ray", concurrency=2)
    memory, began = work.peak_ram(), time.process_time()
    stage.options(gpu_memory="1GiB").map(range(int(count)), executor="ray", concurrency=2)
    return (time.process_time() - began) / int(count), (work.peak_ram() - memory) / int(count)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
