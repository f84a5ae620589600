"""SmolLM2-135M-Instruct in float32 on one thread, with the log on tmpfs. Medians."""

import time
from collections.abc import Iterator
from contextlib import suppress
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from concordia.commands.demo import MODEL
from concordia.integrations.huggingface import resumable, resumable_steps
from tools.benchmark.results import Figure
from tools.harness import Harness

PROMPT, NEW_TOKENS, REPEATS, STEPS = 256, 64, 5, 12


def load_model() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def time_generation(model: Any, interrupt: bool = False) -> float:
    def interrupt_last_token(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if interrupt and tokens.shape[1] == PROMPT + NEW_TOKENS - 1:
            raise InterruptedError
        return scores

    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    start_time = time.perf_counter()
    with suppress(InterruptedError):
        model.generate(
            torch.arange(100, 100 + PROMPT)[None],
            logits_processor=[interrupt_last_token],
            **lengths,
        )
    return time.perf_counter() - start_time


def time_training(directory: str) -> tuple[float, float]:
    """Seconds in the loop's body, and between two bodies."""
    model = get_peft_model(load_model(), LoraConfig(r=8)).train()
    optimizer = torch.optim.AdamW(model.parameters())
    batch, times = torch.arange(100, 132)[None], []
    for _ in resumable_steps(model, optimizer, range(STEPS), state_dir=directory):
        times.append(time.perf_counter())
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    spans = torch.tensor(times, dtype=torch.float64).diff().tolist()
    return median(spans[::2]), median(spans[1::2])


def measure(harness: Harness) -> Iterator[Figure]:
    torch.set_num_threads(1)
    directory = harness.enter_context(TemporaryDirectory(dir="/dev/shm"))
    baseline, protected = load_model(), resumable(load_model(), directory)
    cases = (baseline, False), (protected, True), (protected, False)
    samples = [[time_generation(*case) for case in cases] for _ in range(REPEATS)]
    medians = map(median, zip(*samples, strict=True))
    measured = "{:.1f} s plain, {:.1f} resumable, {:.1f} resumed at the end".format(*medians)
    yield Figure(f"`generate()`, {PROMPT}+{NEW_TOKENS} tokens", measured)
    step_seconds, save_seconds = time_training(directory)
    measured = f"{step_seconds * 1e3:.0f} ms, plus {save_seconds * 1e3:.0f} to save"
    yield Figure("LoRA step, rank 8, 32 tokens", measured)
