"""A small decoder, split over the ranks by tensor or by layer. It knows nothing of Concordia."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

WIDTH, HEAD, VOCABULARY, CONTEXT, LAYERS = 1024, 128, 8192, 128, 2

Hook = Callable[[Any], None]  # is given a weight or a KV tensor, ahead of each exchange


def _create_matrix(rows: int, columns: int) -> Any:
    return torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16) / rows**0.5


class Layer:
    def __init__(self, shards: int) -> None:
        share = WIDTH // shards
        self.qkv, self.out = _create_matrix(WIDTH, 3 * share), _create_matrix(share, WIDTH)
        self.up, self.down = _create_matrix(WIDTH, 4 * share), _create_matrix(4 * share, WIDTH)
        self.kv = self.out.new_zeros(2, 1, share // HEAD, CONTEXT, HEAD)

    def attend(self, hidden: Any, position: Any) -> Any:
        qkv = (rms_norm(hidden, (WIDTH,)) @ self.qkv).view(3, 1, -1, 1, HEAD)
        self.kv.index_copy_(3, position, qkv[1:])
        mask = (torch.arange(CONTEXT, device="cuda") <= position)[None]
        mixed = scaled_dot_product_attention(qkv[0], self.kv[0], self.kv[1], mask)
        return mixed.view(1, -1) @ self.out

    def feed_forward(self, hidden: Any) -> Any:
        return silu(rms_norm(hidden, (WIDTH,)) @ self.up) @ self.down


class Decoder:
    """`step` decodes one token, with no call that waits for the GPU."""

    def __init__(self, pipeline: bool) -> None:
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        torch.manual_seed(0)
        self._embedding, self._head = (
            _create_matrix(VOCABULARY, WIDTH),
            _create_matrix(WIDTH, VOCABULARY),
        )
        torch.manual_seed(1 + self._rank)
        self._layers = [Layer(1 if pipeline else self._size) for _ in range(LAYERS)]
        self._token, self._position = torch.zeros(2, 1, dtype=torch.long, device="cuda")
        self.step = self._step_pipelined if pipeline else self._step_tensor_parallel

    def _step_tensor_parallel(self, hook: Hook) -> Any:
        hidden = self._embedding[self._token]
        for layer in self._layers:
            part = layer.attend(hidden, self._position)
            hook(layer.kv)
            dist.all_reduce(part)
            hidden = hidden + part
            part = layer.feed_forward(hidden)
            hook(layer.up)
            dist.all_reduce(part)
            hidden = hidden + part
        return self._sample(hidden)

    def _step_pipelined(self, hook: Hook) -> Any:
        """The last rank's output is sent to the first, which picks the token."""
        previous_rank, next_rank = (self._rank - 1) % self._size, (self._rank + 1) % self._size
        hidden = self._embedding[self._token]
        if self._rank:
            dist.recv(hidden, previous_rank)
        for layer in self._layers:
            hidden = hidden + layer.attend(hidden, self._position)
            hook(layer.kv)
            hidden = hidden + layer.feed_forward(hidden)
            hook(layer.up)
        dist.send(hidden, next_rank)
        if not self._rank:
            dist.recv(hidden, previous_rank)
        return self._sample(hidden)

    def _sample(self, hidden: Any) -> Any:
        logits = hidden @ self._head
        self._token.copy_(logits.argmax(-1))
        self._position.add_(1).remainder_(CONTEXT)
        return logits
