"""A tensor-parallel decoder that loses ranks in mid-request, and finishes with the same tokens.

    python examples/parity_decoder.py
    python examples/parity_decoder.py --kill 1 2
    python examples/parity_decoder.py --kill 1 2 --device cuda

The launcher holds the tokens and sends each step to all ranks, as an engine's scheduler does.
Survivors keep their KV, and a killed rank's comes back from parity. It uses gloo on a CPU and NCCL
on GPUs, which ranks share if there are too few. The weights are random.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import gelu, rms_norm, scaled_dot_product_attention

from concordia.parity.kv import KVStore, Layout

LAYER_COUNT, HEAD_SIZE, VOCABULARY_SIZE = 2, 16, 256  # each rank has one head
CHUNK_TOKENS, PROMPT_TOKENS, ANSWER_TOKENS = 16, 200, 48
KILL_AFTER_TOKENS = 30  # tokens of the answer
TIMEOUT = timedelta(seconds=60)


class CollectiveError(Exception):
    """A collective failed."""


class Decoder:
    """One rank's weights and KV. `read`, `write` and `prefill` implement the store's `Cache`."""

    def __init__(self, rank: int, rank_count: int, device: torch.device) -> None:
        self.width = width = rank_count * HEAD_SIZE
        generator = torch.Generator().manual_seed(0)

        def create_weights(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator).to(device) / shape[-2] ** 0.5

        self.token_embeddings = create_weights(VOCABULARY_SIZE, width)
        self.position_embeddings = create_weights(PROMPT_TOKENS + ANSWER_TOKENS, width)
        self.output = create_weights(width, VOCABULARY_SIZE)
        shapes = (
            (3, width, HEAD_SIZE),
            (HEAD_SIZE, width),
            (width, 4 * HEAD_SIZE),
            (4 * HEAD_SIZE, width),
        )
        self.layers = [
            [create_weights(rank_count, *shape)[rank] for shape in shapes]
            for _ in range(LAYER_COUNT)
        ]
        self.kv = torch.zeros(
            LAYER_COUNT, 2, PROMPT_TOKENS + ANSWER_TOKENS, HEAD_SIZE, device=device
        )

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self.kv[:, :, start:stop]

    def write(self, start: int, stop: int, shard: torch.Tensor) -> None:
        self.kv[:, :, start:stop] = shard

    def prefill(self, tokens: Sequence[int], start: int, stop: int) -> torch.Tensor:
        """Returns the logits of the token that follows."""
        hidden = (
            self.token_embeddings[list(tokens[start:stop])] + self.position_embeddings[start:stop]
        )
        attention_mask = hidden.new_ones(stop - start, stop, dtype=torch.bool).tril(start)
        for (keys, values), (qkv, projection, up, down) in zip(self.kv, self.layers, strict=True):
            queries, keys[start:stop], values[start:stop] = rms_norm(hidden, [self.width]) @ qkv
            attended = scaled_dot_product_attention(
                queries, keys[:stop], values[:stop], attention_mask
            )
            hidden = hidden + all_reduce_sum(attended @ projection)
            hidden = hidden + all_reduce_sum(gelu(rms_norm(hidden, [self.width]) @ up) @ down)
        return rms_norm(hidden[-1], [self.width]) @ self.output


def all_reduce_sum(part: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(part, async_op=True).wait()  # without a wait, NCCL would raise no error
    return part


def select_gpu(rank: int, rank_count: int) -> torch.device:
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"  # else the watchdog ends the survivors too
    if (
        gpu_count := torch.cuda.device_count()
    ) < rank_count:  # NCCL shares a GPU only between "hosts"
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(device := torch.device("cuda", rank % gpu_count))
    return device


def run_rank(rank: int, options: argparse.Namespace, directory: Path, pipe: Connection) -> None:
    """Serves requests. After a failed collective, it reports that and waits for a new group."""
    torch.set_num_threads(1)
    is_on_gpu = options.device == "cuda"
    device = select_gpu(rank, options.ranks) if is_on_gpu else torch.device("cpu")
    decoder = Decoder(rank, options.ranks, device)
    while True:
        rendezvous_path, tokens = pipe.recv()
        dist.init_process_group(
            "nccl" if is_on_gpu else "gloo",
            store=dist.FileStore(rendezvous_path),
            rank=rank,
            world_size=options.ranks,
            timeout=TIMEOUT,
        )
        try:
            serve_steps(decoder, tokens, options, directory, pipe)
            dist.destroy_process_group()
            return
        except RuntimeError as error:
            cause = str(error)
        # Closing its connections fails the survivors that are waiting for this one.
        if is_on_gpu:
            dist.distributed_c10d._abort_process_group()  # destroying would wait for the dead ranks
        else:
            dist.destroy_process_group()
        pipe.send(CollectiveError(cause))


def serve_steps(
    decoder: Decoder,
    tokens: list[int],
    options: argparse.Namespace,
    directory: Path,
    pipe: Connection,
) -> None:
    layout = Layout(
        "random decoder", torch.float32, (LAYER_COUNT, 2, CHUNK_TOKENS, HEAD_SIZE), CHUNK_TOKENS
    )
    group = dist.new_group(timeout=TIMEOUT)
    with KVStore(
        directory, layout, group, parity=options.parity, device=decoder.kv.device
    ) as store:
        request = store.request("the request", decoder)
        pipe.send(request.recover(tokens, options.prefill_rate)._asdict())
        while new_tokens := pipe.recv():
            start, tokens = len(tokens), tokens + new_tokens
            logits = decoder.prefill(tokens, start, len(tokens))
            request.seal(tokens)
            pipe.send((int(logits.argmax()), float(logits.max())))
        request.release()


class Launcher:
    def __init__(self, options: argparse.Namespace, directory: Path) -> None:
        self.options, self.directory, self.rendezvous_count = options, directory, 0
        self.processes: dict[int, BaseProcess] = {}
        self.pipes: dict[int, Connection] = {}

    def start_ranks(self, tokens: list[int]) -> Any:
        """Starts the ranks that are missing. All then recover the KV of `tokens`."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["concordia.parity.kv", "concordia.parity.codes.host"])
        for rank in set(range(self.options.ranks)) - set(self.pipes):
            self.pipes[rank], child_pipe = context.Pipe()
            arguments = rank, self.options, self.directory, child_pipe
            self.processes[rank] = context.Process(target=run_rank, args=arguments)
            self.processes[rank].start()
            child_pipe.close()
        self.rendezvous_count += 1
        return self.send_request(
            (str(self.directory / f"rendezvous-{self.rendezvous_count}"), tokens)
        )

    def send_request(self, message: object) -> Any:
        """Sends `message` to all ranks. Returns their reply, or None if any has died."""
        for pipe in self.pipes.values():
            with suppress(ConnectionError):
                pipe.send(message)
        replies = []
        for rank, pipe in list(self.pipes.items()):
            try:
                replies.append(pipe.recv())
            except (EOFError, ConnectionError):
                self.processes[rank].join()
                del self.pipes[rank]
        if len(replies) < self.options.ranks:
            return None
        if failures := [reply for reply in replies if isinstance(reply, CollectiveError)]:
            raise failures[0]
        return replies[0]

    def kill(self, ranks: Sequence[int]) -> None:
        for rank in ranks:
            self.processes[rank].kill()
            self.processes[rank].join()


def generate_answer(launcher: Launcher, killed_ranks: list[int]) -> dict[str, Any]:
    tokens: list[int] = []
    prompt = [number * number % 251 for number in range(PROMPT_TOKENS)]
    steps = [
        prompt[start : start + CHUNK_TOKENS] for start in range(0, PROMPT_TOKENS, CHUNK_TOKENS)
    ]
    result: dict[str, list[Any]] = {"tokens": [], "logits": [], "recoveries": []}
    if launcher.start_ranks(tokens) is None:
        raise SystemExit("a rank did not start")
    while len(result["tokens"]) < ANSWER_TOKENS:
        if len(result["tokens"]) == KILL_AFTER_TOKENS and not result["recoveries"]:
            launcher.kill(killed_ranks)
        if (prediction := launcher.send_request(steps[0])) is None:
            if result["recoveries"] or (recovery := launcher.start_ranks(tokens)) is None:
                raise SystemExit("ranks died again")
            result["recoveries"].append(recovery)
            continue
        tokens += steps.pop(0)
        if not steps:
            steps.append([prediction[0]])
            result["tokens"].append(prediction[0])
            result["logits"].append(round(prediction[1], 6))
    launcher.send_request([])
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=4, choices=range(1, 9))
    parser.add_argument("--parity", type=int, default=2, choices=range(1, 9))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--kill", type=int, nargs="+", default=[], metavar="RANK")
    parser.add_argument("--prefill-rate", type=float, help="tokens a second, for hybrid recovery")
    options = parser.parse_args()
    if not set(options.kill) <= set(range(options.ranks)):
        parser.error(f"--kill takes ranks from 0 to {options.ranks - 1}")
    if options.device == "cuda" and not torch.cuda.device_count():
        parser.error("torch sees no GPU")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    with ExitStack() as stack:
        launcher = Launcher(options, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(lambda: launcher.kill(list(launcher.processes)))
        print(json.dumps(generate_answer(launcher, options.kill)))


if __name__ == "__main__":
    main()
