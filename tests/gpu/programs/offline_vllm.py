"""An offline vLLM program that is faulted while it generates. Run it under concordia-run."""

import os
import random
import sys
import threading
import time

from vllm import LLM, SamplingParams

from concordia import control
from tools.benchmark.workloads.vllm_server import WORKER_EXTENSION, get_engine_status


def inject_faults(client):
    for operation in ("inject", "inject-memory-loss"):
        time.sleep(random.uniform(0.5, 1.5))
        client.operate(get_engine_status(client).pid, operation)


def main():
    engine = LLM(
        sys.argv[1],
        enforce_eager=True,
        max_model_len=2048,
        kv_cache_memory_bytes=2 << 30,
        gpu_memory_utilization=0.05,
        worker_extension_cls=WORKER_EXTENSION,
    )
    generator = random.Random(0)
    prompts = [{"prompt_token_ids": generator.choices(range(10, 1000), k=300)} for _ in range(8)]
    parameters = SamplingParams(seed=1, max_tokens=150, ignore_eos=True)

    def generate_tokens():
        outputs = engine.generate(prompts, parameters, use_tqdm=False)
        return [each.outputs[0].token_ids for each in outputs]

    expected = generate_tokens()
    client = control.discover(os.getppid())[0]
    threading.Thread(target=inject_faults, args=(client,), daemon=True).start()
    deadline, recovery_count = time.monotonic() + 60, 0
    while recovery_count < 2:
        assert time.monotonic() < deadline, f"only {recovery_count} faults were recovered from"
        recovery_count = get_engine_status(client).recoveries
        assert generate_tokens() == expected, "the tokens differ"


if __name__ == "__main__":
    main()
