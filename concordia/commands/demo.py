"""The demo that needs no GPU: kill a chat model mid-answer, and watch it finish."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from rich.console import Console

from concordia.commands import RUN
from concordia.commands.child import read_original_environment
from concordia.commands.run import get_driver_error
from concordia.errors import RequestRejectedError
from concordia.events import escape_unprintable
from concordia.scratch import get_scratch_root

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Answer:
    """What one process reported."""

    prompt_token_count: int
    text: str = ""
    token_count: int = 0
    computed: int = 0  # positions that went through the model's layers
    logits: str | None = None  # their digest, once the answer is whole


def has_torch_gpu() -> bool:
    if get_driver_error():
        return False
    import torch

    return bool(torch.cuda.is_available())


def stream_answers(
    command: Sequence[str], console: Console, kill_after: int | None = None
) -> list[Answer]:
    """Show each process's answer as it comes, and kill the first after so many tokens."""
    answers: list[Answer] = []
    environment = read_original_environment() | {
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONUNBUFFERED": "1",
    }
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                match json.loads(line):
                    case {"question": question, "prompt": prompt}:
                        if answers:
                            console.print("\n\nSIGKILL.", style="bold red", end=" ")
                            console.print("Started again; what the log gives back is in green.")
                        answers.append(Answer(prompt))
                        console.print(f"> {question}", style="bold")
                    case {"pid": pid, "text": text, "computed": computed}:
                        answer = answers[-1]
                        answer.text += text
                        answer.token_count += 1
                        shown = "\n".join(map(escape_unprintable, text.split("\n")))
                        console.print(shown, style="" if computed else "green", end="")
                        if len(answers) == 1 and answer.token_count == kill_after:
                            os.kill(pid, signal.SIGKILL)
                    case {"logits": logits, "tokens": tokens, "computed": computed}:
                        answer = answers[-1]
                        answer.logits, answer.token_count, answer.computed = (
                            logits,
                            tokens,
                            computed,
                        )
            process.wait()
        finally:
            process.terminate()
    if process.returncode:
        raise RequestRejectedError(f"the demo's model failed with status {process.returncode}")
    console.print("\n")
    return answers


def find_problem(clean: Answer, attempts: Sequence[Answer]) -> str | None:
    """Why the demo failed, if it did."""
    last = attempts[-1]
    if len(attempts) == 1 or attempts[0].logits:
        return "The answer was whole before the kill could land."
    if (last.text, last.logits) != (clean.text, clean.logits):
        return "The resumed answer is not the clean one."
    if last.computed > clean.computed - clean.prompt_token_count:
        return "The second process computed the prompt again."
    return None


def run_demo(model: str, console: Console) -> bool:
    console.soft_wrap = True
    chat = [sys.executable, "-m", "concordia.commands.demo_chat", model]
    console.print(
        f"1. {escape_unprintable(model)} on the CPU, left alone. The first run downloads it.\n"
    )
    (clean,) = stream_answers(chat, console)

    console.print("2. The same under `concordia-run --restart 1`, killed halfway.\n")
    with TemporaryDirectory(prefix="concordia-demo-", dir=get_scratch_root()) as directory:
        launch = [*RUN, "--restart=1", "--quiet", "--incident-dir=none"]
        command = [*launch, f"--state-dir={directory}", "--", *chat, "--protected"]
        attempts = stream_answers(command, console, kill_after=clean.token_count // 2)

    if reason := find_problem(clean, attempts):
        console.print("FAILED", style="bold red")
        console.print(reason)
        return False
    computed = attempts[-1].computed
    console.print("PASSED", style="bold green")
    console.print(
        f"Same answer ({clean.token_count} sampled tokens), and the same logits to the bit."
    )
    console.print(
        f"No second prefill: the {clean.prompt_token_count}-token prompt and "
        f"{clean.token_count - computed} tokens came from the log, and the other {computed} "
        "were computed."
    )
    return True
