"""Kills generation and LoRA training with SIGKILL, and compares their end with a clean run's."""

import hashlib
import multiprocessing
import os
import signal
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3ForCausalLM

from concordia import Session
from concordia.integrations.huggingface import resumable, resumable_steps
from concordia.log import PAGE

PROMPT, NEW_TOKENS, KILL_AT_TOKEN = 40, 24, 12
EPOCHS, KILL_AT_STEP = 3, 7
_TIMEOUT = 120


def create_tiny_model(device, config_class=Qwen3Config, **changes):
    sizes = {"vocab_size": 500, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    shape = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    torch.set_num_threads(1)  # more would only spin
    torch.manual_seed(0)
    config = config_class(**sizes | shape | tokens | changes)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()


@contextmanager
def record_computed_positions(model):
    """How many positions enter the model's layers, at each call."""
    counts = []

    def record_count(module, arguments):
        if module is model.get_input_embeddings():
            counts.append(arguments[0].shape[-1])

    with torch.nn.modules.module.register_module_forward_pre_hook(record_count):
        yield counts


def generate(device, directory, kill, sample):
    def kill_at_token(tokens, scores):
        if kill and tokens.shape[1] == PROMPT + KILL_AT_TOKEN:
            os.kill(os.getpid(), signal.SIGKILL)
        return scores

    model = create_tiny_model(device)
    if directory:
        resumable(model, directory)
    prompt = torch.randint(1, 500, (2, PROMPT)).to(device)
    with record_computed_positions(model) as computed:
        output = model.generate(
            prompt,
            max_new_tokens=NEW_TOKENS,
            do_sample=sample,
            logits_processor=[kill_at_token],
            output_logits=True,
            return_dict_in_generate=True,
        )
    logits = hashlib.sha256(torch.cat(output.logits).float().cpu().numpy()).hexdigest()
    return {"output": (output.sequences.tolist(), logits), "computed": computed}


def train(device, directory, kill):
    from peft import LoraConfig, get_peft_model

    np.random.seed(0)  # the killed and the resumed run must start alike
    base = create_tiny_model(
        device, attn_implementation="eager"
    )  # fused backward passes use atomics
    config = LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    model = get_peft_model(base, config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
    loader = torch.utils.data.DataLoader(torch.randint(500, (8, 16)), batch_size=2, shuffle=True)
    batches = (batch for _ in range(EPOCHS) for batch in loader)
    if directory:
        batches = resumable_steps(
            model, optimizer, loader, scheduler, epochs=EPOCHS, state_dir=directory
        )

    losses = []
    checkpoints = []
    checkpoint = Session.checkpoint

    def record_checkpoint(*arguments):
        checkpoints.append(checkpoint(*arguments))
        return checkpoints[-1]

    with patch.object(Session, "checkpoint", record_checkpoint):
        for batch in batches:
            loss = model(batch.to(device), labels=batch.to(device)).loss
            loss.backward()
            optimizer.step()
            if kill and len(losses) == KILL_AT_STEP:
                os.kill(os.getpid(), signal.SIGKILL)
            scheduler.step()
            optimizer.zero_grad()
            losses.append(loss.item().hex())
    states = [value for state in optimizer.state.values() for value in state.values()]
    return {
        "losses": losses,
        "logged": [each.wait().dirty for each in checkpoints[:-1]],  # the last marks the end
        "adapter": sum(each.nbytes for each in model.parameters() if each.requires_grad),
        "optimizer": sum(each.nbytes for each in states),
    }


def run_until_killed(device, root, cases):
    """Runs each case up to its SIGKILL."""
    # Forking skips the imports, but an import may have started CUDA, which does not survive it.
    context = multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")
    context.set_forkserver_preload([Qwen3ForCausalLM.__module__, "jit_handlers.host", "peft"])
    processes = [
        context.Process(target=run_case, args=(case, device, root / case, True)) for case in cases
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(_TIMEOUT)
        process.kill()
    for case, process in zip(cases, processes, strict=True):
        if process.exitcode != -signal.SIGKILL:
            raise RuntimeError(f"{case} ended with {process.exitcode}, and not at its SIGKILL")


def run_case(case, device, directory, kill=False):
    if case == "lora":
        return train(device, directory, kill)
    return generate(device, directory, kill, sample=case == "sampled")


def check_generation(clean, resumed):
    assert resumed["output"] == clean["output"], "the tokens or logits differ"
    assert set(resumed["computed"]) == {1}, "the prompt was prefilled again"
    assert len(resumed["computed"]) <= NEW_TOKENS - KILL_AT_TOKEN, resumed["computed"]


def check_training(clean, resumed):
    skipped_count = len(clean["losses"]) - len(resumed["losses"])
    assert skipped_count in (KILL_AT_STEP - 1, KILL_AT_STEP), f"resumed at step {skipped_count}"
    assert resumed["losses"] == clean["losses"][skipped_count:], "the losses differ"
    limits = {name: -(-resumed[name] // PAGE) * PAGE for name in ("adapter", "optimizer")}
    limits |= {"random": 3 * PAGE, "fetches": 6 * PAGE}
    assert resumed["logged"], "no step was logged"
    for step in resumed["logged"]:  # no frozen weights are logged
        assert {"adapter", "optimizer"} <= step.keys(), step
        assert all(size <= limits.get(name, 0) for name, size in step.items()), step


def check_resumption(device, root, cases=("greedy", "sampled", "lora")):
    run_until_killed(device, root, cases)
    for case in cases:
        check = check_training if case == "lora" else check_generation
        check(run_case(case, device, None), run_case(case, device, root / case))
