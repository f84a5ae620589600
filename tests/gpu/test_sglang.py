"""A real SGLang server under concordia-run."""

import asyncio
import random
from functools import partial
from itertools import cycle, islice

import pytest

from concordia.commands.load import generate_bodies, run_clients
from tools.benchmark.workloads import vllm_server
from tools.harness import create_python_command
from tools.machine import find_free_port

pytestmark = [pytest.mark.requires("sglang"), pytest.mark.timeout(1200)]

FAULT_COUNT, CLIENT_COUNT = 10, 32


class Server(vllm_server.Server):
    def __init__(self, harness):
        port, model_directory = find_free_port(), vllm_server.prepare_model("0.6B")
        self.name, self.url = "sglang", f"http://127.0.0.1:{port}"
        options = f"--model-path={model_directory}", f"--port={port}", "--served-model-name=model"
        command = create_python_command(
            "sglang.launch_server", *options, "--enable-deterministic-inference"
        )
        environment = vllm_server.LOCAL_ENVIRONMENT | {"SGLANG_HOST_IP": "127.0.0.1"}
        self.process = harness.start(self.name, command, [], environment, log_stdout=True)
        self.read_events = self.process.read_events


async def check_faults(server):
    await server.wait_until_ready()
    bodies = generate_bodies("model", 1024, 256, seed=0)
    bodies = [body | {"temperature": 0} for body in islice(bodies, CLIENT_COUNT)]
    run_load = partial(run_clients, server.url, CLIENT_COUNT)
    reference = await run_load(iter(bodies), bool)
    expected = {tuple(each.body["prompt"]): each.token_ids for each in reference}

    is_done, generator = False, random.Random(0)
    load = asyncio.create_task(run_load(cycle(bodies), lambda: is_done))
    try:
        for count in range(1, FAULT_COUNT + 1):
            await asyncio.sleep(generator.uniform(2, 4))
            await server.inject_fault("inject" if count % 3 else "inject-memory-loss")
            await server.wait_for_events("retried", count)
    finally:
        is_done = True
    completions = await load
    vllm_server.require_no_errors(reference + completions)
    for each in completions:
        assert each.token_ids and each.token_ids == expected[tuple(each.body["prompt"])]


def test_faults_under_load_fail_no_request_and_change_no_token(harness):
    asyncio.run(check_faults(Server(harness)))
