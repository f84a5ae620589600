"""Starts `transformers serve` on a tiny seeded model, and streams a completion in each step."""

import json
import re
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

from tests.gpu.programs.steps import serve

HOST = "127.0.0.1"
WORDS, WIDTH, LAYERS, TOKENS = 512, 128, 2, 32


def _write_model(directory):
    """By hand, since importing transformers here too would double the start-up time."""
    random = np.random.default_rng(0)
    matrices = {"model.embed_tokens": WORDS, "lm_head": WORDS}
    norms = ["model.norm"]
    for layer in (f"model.layers.{number}" for number in range(LAYERS)):
        matrices |= {f"{layer}.self_attn.{part}_proj": WIDTH for part in "qkvo"}
        matrices |= {f"{layer}.mlp.{part}_proj": WIDTH for part in ("gate", "up", "down")}
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    weights = {name: random.normal(0, 0.2, (rows, WIDTH)) for name, rows in matrices.items()}
    weights |= {name: np.ones(WIDTH) for name in norms}
    tensors = {f"{name}.weight": values.astype(np.float32) for name, values in weights.items()}
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})

    vocabulary = {f"w{number}": number for number in range(WORDS)}
    files = {
        "config": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": WORDS,
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": 2,
            "eos_token_id": None,
        },
        "generation_config": {"do_sample": True},
        "tokenizer": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
        },
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    for name, content in files.items():
        (directory / f"{name}.json").write_text(json.dumps(content))


def _start_server(model, stack):
    """The port that the server chose, read from its log."""
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model]
    options = ["--device", "cuda:0", "--host", HOST, "--port", "0"]
    server = subprocess.Popen(
        [*command, *options], stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    stack.callback(server.wait)
    stack.callback(server.terminate)
    ports = SimpleQueue()

    def relay():
        for line in server.stderr or ():
            sys.stderr.write(line)
            if found := re.search(rf"running on http://{HOST}:(\d+)", line):
                ports.put(int(found[1]))
        ports.put(0)

    threading.Thread(target=relay, daemon=True).start()
    return ports.get() or sys.exit("the server did not start")


def _complete(port, prompt):
    """One request on one connection, with no retry."""
    body = {"prompt": prompt, "max_tokens": TOKENS, "stream": True, "seed": 0}
    with closing(HTTPConnection(HOST, port)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        lines = connection.getresponse().read().decode().splitlines()
    chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    texts = [choice["text"] for chunk in chunks for choice in chunk.get("choices", ())]
    if len("".join(texts).split()) != TOKENS:
        sys.exit(f"the stream did not hold {TOKENS} tokens: {lines[-3:]}")
    return "".join(texts)


def set_up(stack):
    model = stack.enter_context(TemporaryDirectory())
    _write_model(Path(model))
    port = _start_server(model, stack)
    text = "w1 w2 w3"

    def step(_):
        nonlocal text
        text = _complete(port, text)
        return text.encode()

    return step


if __name__ == "__main__":
    with ExitStack() as stack:
        serve(lambda: set_up(stack))
