"""A real vLLM server under `concordia-run --restart` keeps its KV across SIGKILL.

It also runs with a CPU build of vLLM. For two ranks, pass
`--vllm-model=openai-community/gpt2 --vllm-prompt-tokens=900 --vllm-arguments="-tp 2"`.
"""

import json
import random
import re
import shlex
import urllib.request
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from concordia.log import PAGE, StateDirectory
from concordia.record_cache.pages import round_up_to_pages
from tools.benchmark.workloads.vllm_server import CONNECTOR, LOCAL_ENVIRONMENT, SERVE_COMMAND
from tools.harness import kill_processes
from tools.machine import find_free_port

pytestmark = [pytest.mark.requires("vllm"), pytest.mark.timeout(1800)]

CHUNK_LENGTH, OUTPUT_LENGTH, TIMEOUT = 256, 24, 600


class Server:
    def __init__(self, harness, state_directory, arguments):
        self._url = f"http://127.0.0.1:{(port := find_free_port())}"
        self._client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        command = [*SERVE_COMMAND, *arguments, "--host=127.0.0.1", f"--port={port}"]
        command += ["--enable-prompt-tokens-details", "--kv-transfer-config", json.dumps(CONNECTOR)]
        environment = LOCAL_ENVIRONMENT | {"CONCORDIA_STATE_DIR": str(state_directory)}
        self._process = harness.start(
            "vllm", command, ["--restart=2"], environment, log_stdout=True
        )

    def wait_for_start(self, count):
        def is_healthy():
            if self._process.read_log().count("Application startup complete") >= count:
                with suppress(OSError), self._client.open(f"{self._url}/health", timeout=5):
                    return True
            return False

        self._process.wait_until(is_healthy, f"start {count}", TIMEOUT)

    def kill_vllm(self):
        processes = self._process.list_descendants()
        kill_processes(
            [each for each in processes if "concordia-supervisor" not in str(each.cmdline())]
        )

    def complete(self, prompt, **fields):
        """Returns the tokens, their log-probabilities, and how many tokens were not prefilled."""
        body = {"prompt": prompt, "max_tokens": OUTPUT_LENGTH, "temperature": 0, "logprobs": 0}
        data = json.dumps(body | {"ignore_eos": True} | fields).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/v1/completions", data, headers)
        earlier_failed_count = self._count_failed_tokens()
        with self._client.open(request, timeout=TIMEOUT) as response:
            reply = json.load(response)
        output, details = reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]
        # vLLM reports the tokens that it tried to load, and only its log has those that failed.
        failed_count = self._count_failed_tokens() - earlier_failed_count
        cached_count = (details["cached_tokens"] if details else 0) - failed_count
        return output["tokens"], output["token_logprobs"], cached_count

    def _count_failed_tokens(self):
        log = self._process.read_log()
        return sum(map(int, re.findall(r"load failure.*\((\d+) tokens aff", log)))


def corrupt_slot(state_directory, slot):
    """Flips a bit in the first page of one rank's record, which follows the slot's header page."""
    directory = min(state_directory.glob("kv-*"))
    with StateDirectory(directory, write=False) as opened:
        stride, page = 1 + round_up_to_pages(opened.manifest.meta["size"]) // PAGE, bytearray(PAGE)
        opened.log.read(np.array([slot * stride + 1], np.uint64), page)
    with (directory / "concordia.log").open("r+b") as file:
        file.seek(file.read().index(page))
        file.write(bytes([page[0] ^ 1]))


def test_kv_outlives_the_server(harness, pytestconfig):
    from huggingface_hub import try_to_load_from_cache

    def check_completion(expected_cached_count, **fields):
        tokens, logprobs, cached_count = server.complete(prompt, **fields)
        assert (tokens, cached_count) == (first_tokens, expected_cached_count)
        assert logprobs == pytest.approx(first_logprobs, abs=0.01)

    model, length = pytestconfig.option.vllm_model, pytestconfig.option.vllm_prompt_tokens
    assert length > 3 * CHUNK_LENGTH, "--vllm-prompt-tokens must cover more than three chunks"
    if not Path(model).exists() and not try_to_load_from_cache(model, "config.json"):
        pytest.skip(f"it needs the model: run `hf download {model}`, or pass --vllm-model")
    state_directory = Path(harness.enter_context(TemporaryDirectory()))
    arguments = [model, "--dtype=float32", "--enforce-eager"]
    arguments += [f"--max-model-len={length + OUTPUT_LENGTH}"]
    arguments += shlex.split(pytestconfig.option.vllm_arguments)
    server = Server(harness, state_directory, arguments)
    prompt = random.Random(0).choices(range(1000, 20000), k=length)

    server.wait_for_start(1)
    first_tokens, first_logprobs, cached_count = server.complete(prompt)
    assert cached_count == 0
    server.kill_vllm()
    server.wait_for_start(2)
    check_completion((length - 1) // CHUNK_LENGTH * CHUNK_LENGTH)
    check_completion(0, cache_salt="other")
    server.kill_vllm()
    corrupt_slot(state_directory, 2)
    server.wait_for_start(3)
    check_completion(2 * CHUNK_LENGTH)
