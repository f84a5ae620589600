"""`concordia demo` without a GPU."""

import io
import sys
from dataclasses import replace

import pytest
from rich.console import Console

from concordia.commands import RUN, demo
from concordia.errors import RequestRejectedError

# Mimics commands/demo_chat.py. Its first process waits to be killed after three tokens.
CHAT = """
import json, os, signal
directory = os.environ["CONCORDIA_STATE_DIR"]
resumed = os.path.exists(directory)
os.makedirs(directory, exist_ok=True)
print(json.dumps({"question": "Why?", "prompt": 9}))
for number, text in enumerate(["a ", "[b] ", "\\x1b[2J ", "d"]):
    if number == 3 and not resumed:
        signal.pause()
    print(json.dumps({"pid": os.getpid(), "text": text, "computed": number // 3}))
print(json.dumps({"logits": "ab", "tokens": 4, "computed": 1}))
"""
CLEAN = demo.Answer(
    prompt_token_count=9, text="a [b] \x1b[2J d", token_count=4, computed=12, logits="ab"
)


def test_the_first_process_is_killed_and_the_result_depends_on_the_second():
    screen = io.StringIO()
    command = [*RUN, "--restart=1", "--quiet", sys.executable, "-Sc", CHAT]
    first, second = demo.stream_answers(command, Console(file=screen, markup=False), kill_after=3)
    assert (first.token_count, first.logits) == (3, None)
    assert "a [b] \\x1b[2J d" in screen.getvalue().partition("SIGKILL")[2]

    assert demo.find_problem(CLEAN, [first, second]) is None
    assert "before the kill" in demo.find_problem(CLEAN, [second])
    assert "not the clean one" in demo.find_problem(CLEAN, [first, replace(second, logits="cd")])
    assert "prompt again" in demo.find_problem(CLEAN, [first, CLEAN])


def test_a_model_that_fails_is_no_pass():
    with pytest.raises(RequestRejectedError, match="status 3"):
        demo.stream_answers(["sh", "-c", "exit 3"], Console(file=io.StringIO()))
