"""An ordinary transformers program, with a model shaped like Qwen3-0.6B. It generates once for each
line of JSON on stdin, and replies with a digest of the logits.
"""

import argparse
import json
import random
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache, Qwen3Config

from tools.benchmark.workloads.digest import compute_digest

CONFIG = Qwen3Config(
    vocab_size=151936,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    tie_word_embeddings=True,
)


def schedule_fault(model: Any, cache: Any, fault: Any, target: str, token_count: int) -> Any:
    """Has a random layer of a random step overwrite weights or KV, and then fault."""
    step, steps = random.randrange(1, token_count), iter(range(token_count))

    def trigger_fault(*_: object) -> None:
        if next(steps) == step:
            weights = [each for each in model.parameters() if each.dim() == 2]
            tensor = random.choice(
                weights if target == "weights" else [c.keys for c in cache.layers]
            )
            fault.trigger(tensor.data_ptr(), tensor.nbytes)

    return random.choice(model.model.layers).register_forward_hook(trigger_fault)


def generate(
    model: Any, fault: Any, seed: int, token_count: int, mode: str, fault_target: str = ""
) -> Any:
    torch.manual_seed(seed)
    prompt = torch.randint(CONFIG.vocab_size, (1, 64)).cuda()
    cache = DynamicCache(config=CONFIG)
    hook = schedule_fault(model, cache, fault, fault_target, token_count) if fault_target else None
    output = model.generate(
        prompt,
        past_key_values=cache,
        max_new_tokens=token_count,
        min_new_tokens=token_count,
        do_sample=mode == "sampled",
        output_logits=True,
        return_dict_in_generate=True,
    )
    if hook:
        hook.remove()
    return torch.cat(output.logits)


class CapturedGraph:
    """One forward pass as a captured graph, fed its own output."""

    def __init__(self, model: Any) -> None:
        self.tokens = torch.zeros((1, 16), dtype=torch.long, device="cuda")
        mask = torch.full((16, 16), -1e4, dtype=model.dtype, device="cuda").triu(1)[None, None]
        self.graph = torch.cuda.CUDAGraph()
        self._mask = mask
        model(self.tokens, attention_mask=mask, use_cache=False)
        with torch.cuda.graph(self.graph):
            self.logits = model(self.tokens, attention_mask=mask, use_cache=False).logits

    def run(self, seed: int, steps: int) -> Any:
        torch.manual_seed(seed)
        self.tokens.copy_(torch.randint(CONFIG.vocab_size, (1, 16)))
        for _ in range(steps):
            self.graph.replay()
            self.tokens.copy_((self.logits.argmax(-1) + self.tokens.roll(1)) % CONFIG.vocab_size)
            self.tokens[0, 0].item()
        return self.logits[0]


@torch.no_grad()  # type: ignore[untyped-decorator]
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attention", default="sdpa")
    parser.add_argument("--faults", action="store_true", help="allow jobs with a fault_target")
    parser.add_argument("--wait", action="store_true", help="exchange a line after the imports")
    options = parser.parse_args()
    if options.wait:
        import transformers.models.qwen3.modeling_qwen3  # noqa: F401

        print(flush=True)
        sys.stdin.readline()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(
            CONFIG, dtype=torch.bfloat16, attn_implementation=options.attention
        ).eval()
    fault = graph = None
    if options.faults:
        from tools.benchmark.workloads.faults import TransientFault

        fault = TransientFault()
    for job in map(json.loads, sys.stdin):
        if job["mode"] == "graph":
            graph = graph or CapturedGraph(model)
            start_time = time.perf_counter()
            logits = graph.run(job["seed"], job["token_count"])
        else:
            start_time = time.perf_counter()
            logits = generate(model, fault, **job)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start_time
        print(json.dumps({"digest": compute_digest(logits), "seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()
