"""llama.cpp's own server, as the manual starts it, with a tiny model of random weights."""

import json
import os
import re
import sys
import urllib.request

import gguf
import numpy as np

import vacate
from support import ROOT

WIDTH, TOKENS = 32, ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


def write_model(path):
    model = gguf.GGUFWriter(path, "llama")
    model.add_context_length(4096)
    model.add_embedding_length(WIDTH)
    model.add_feed_forward_length(WIDTH)
    model.add_block_count(1)
    model.add_head_count(1)
    model.add_layer_norm_rms_eps(1e-5)
    model.add_tokenizer_model("llama")
    model.add_token_list(TOKENS)
    model.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256)
    squares = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    shapes = {"token_embd": (len(TOKENS), WIDTH), **{f"blk.0.{name}": (WIDTH, WIDTH) for name in squares}}
    shapes |= dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], WIDTH)
    for name, shape in shapes.items():
        model.add_tensor(f"{name}.weight", np.random.default_rng(0).normal(size=shape).astype("float32"))
    model.write_header_to_file()
    model.write_kv_data_to_file()
    model.write_tensors_to_file()
    model.close()


def test_the_manuals_recipe_answers_and_is_verified_gone(gpu):
    write_model("tiny.gguf")
    (recipe,) = re.findall(r'`(\["llama-server".*?\])`', (ROOT / "docs/programs.md").read_text())
    env = {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}", "LLAMA_OFFLINE": "1"}
    question = json.dumps({"prompt": "Hi", "n_predict": 4, "grammar": "root ::= [a-z]{9}"}).encode()
    argv = eval(recipe, {"path": "tiny.gguf"})
    with vacate.server(argv, ready="/health", gpu_memory="2GiB", env=env, timeout=120) as server:
        ask = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        answer = json.load(ask(f"{server.url}/completion", question))
    assert re.fullmatch("[a-z]{4}", answer["content"])
    assert (server.report.status, server.report.verdict, server.report.killed_processes) == (
        "succeeded",
        "released",
        (),
    )
