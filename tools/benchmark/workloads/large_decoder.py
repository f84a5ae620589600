"""A decoder of Llama-3-8B's shape, built as serving engines are: seeded weights, a pool of KV, and
a CUDA graph for each batch size. It knows nothing of Concordia.

It runs one job for each line of JSON on stdin, and replies with a digest and times.
"""

import json
import sys
import time
from typing import Any

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from tools.benchmark.workloads.digest import compute_digest

LAYERS, WIDTH, INNER, VOCABULARY = 32, 4096, 14336, 128256
GROUPS, GROUP_SIZE, HEAD = 8, 4, 128  # KV heads, query heads for each, and their size
CONTEXT, SEQUENCES = 1024, 32  # 4 GiB of KV
SPARE_GIB = 36


def _create_matrix(rows: int, columns: int) -> Any:
    return torch.empty(rows, columns, dtype=torch.bfloat16).normal_(std=columns**-0.5)


class Layer:
    def __init__(self) -> None:
        self._qkv = _create_matrix(GROUPS * (GROUP_SIZE + 2) * HEAD, WIDTH)
        self._output = _create_matrix(WIDTH, WIDTH)
        self._up, self._down = _create_matrix(2 * INNER, WIDTH), _create_matrix(WIDTH, INNER)
        self.kv = self._output.new_empty(2, SEQUENCES, GROUPS, CONTEXT, HEAD).normal_()

    def __call__(self, hidden: Any, positions: Any, mask: Any) -> Any:
        """One token of each sequence under a `mask`, or with none, whole prompts."""
        batch, length, _ = hidden.shape
        heads = linear(rms_norm(hidden, (WIDTH,)), self._qkv).view(batch, length, -1, HEAD)
        queries, new = heads.transpose(1, 2).split([GROUPS * GROUP_SIZE, 2 * GROUPS], 1)
        keys, values = kv = self.kv[:, :batch]
        kv.index_copy_(3, positions, new.unflatten(1, (2, GROUPS)).transpose(0, 1))
        if mask is None:
            attended = scaled_dot_product_attention(
                queries, keys, values, is_causal=True, enable_gqa=True
            )
            attended = attended.transpose(1, 2)
        else:
            attended = scaled_dot_product_attention(
                queries.reshape(batch, GROUPS, -1, HEAD), keys, values, mask
            )
        hidden = hidden + linear(attended.reshape(hidden.shape), self._output)
        gate, up = linear(rms_norm(hidden, (WIDTH,)), self._up).chunk(2, -1)
        return hidden + linear(silu(gate) * up, self._down)


class Decoder:
    def __init__(self) -> None:
        self._embedding, self._head = (_create_matrix(VOCABULARY, WIDTH) for _ in range(2))
        self._layers = [Layer() for _ in range(LAYERS)]
        self._graphs: dict[int, tuple[Any, Any]] = {}
        self._tokens = torch.zeros(SEQUENCES, 1, dtype=torch.long)
        self._position = torch.zeros(1, dtype=torch.long)

    def _forward(self, tokens: Any, positions: Any, mask: Any = None) -> Any:
        hidden = self._embedding[tokens]
        for layer in self._layers:
            hidden = layer(hidden, positions, mask)
        return linear(rms_norm(hidden[:, -1], (WIDTH,)), self._head)

    def _step(self, batch: int) -> Any:
        mask = (torch.arange(CONTEXT) <= self._position)[None]
        logits = self._forward(self._tokens[:batch], self._position, mask)
        self._tokens[:batch] = (logits.argmax(-1, keepdim=True) + self._position) % VOCABULARY
        self._position.add_(1)
        return logits

    def decode(self, batch: int, steps: int) -> tuple[Any, list[float]]:
        if batch not in self._graphs:
            self._position.zero_()
            self._step(batch)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self._graphs[batch] = graph, self._step(batch)
        graph, logits = self._graphs[batch]
        self._tokens.random_(VOCABULARY)
        self._position.zero_()
        times = [time.time()]
        for _ in range(steps):
            graph.replay()
            self._tokens.cpu()
            times.append(time.time())
        return logits, times

    def prefill(self, batch: int, steps: int) -> tuple[Any, list[float]]:
        times = [time.time()]
        for _ in range(steps):
            prompts = torch.randint(VOCABULARY, (batch, CONTEXT))
            logits = self._forward(prompts, torch.arange(CONTEXT))
            logits.argmax(-1).cpu()
            times.append(time.time())
        return logits, times


def main() -> None:
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    decoder, pool = Decoder(), []
    for line in sys.stdin:
        job = json.loads(line)
        torch.manual_seed(job["seed"])
        mode, batch = job["mode"].split()
        if mode == "grow":
            pool += [torch.zeros(1 << 30, dtype=torch.uint8) for _ in range(SPARE_GIB)]
        run = decoder.prefill if mode == "prefill" else decoder.decode
        logits, times = run(int(batch), job["token_count"])
        reply = {"digest": compute_digest(logits), "times": times}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()
