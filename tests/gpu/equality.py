"""In batch-invariant mode, every request must give the tokens that it gives without faults."""

import asyncio
import itertools
import json
import random
from functools import partial

from concordia.commands.load import run_clients
from tools.benchmark.workloads.vllm_server import create_small_pool_flags
from tools.harness import print_progress

BATCH_INVARIANT = {"VLLM_BATCH_INVARIANT": "1"}
SMALL_POOL = create_small_pool_flags(7)
CLIENT_COUNT, BODY_COUNT = 32, 32
OVERWRITE_TARGETS = (
    *("weights", "live KV", "cached KV", "rotary table", "block tables", "workspaces"),
    *["every allocation"] * 3,
)
# No step writes these, so a recovery must restore every overwritten byte. The other targets' ranges
# are chosen steps before the fault, and may by then be unused or already hold the pattern.
READ_ONLY_TARGETS = ("weights", "rotary table")
# For each overwritten target, the source line that verifies it, and a replacement that does not.
UNVERIFIED = {
    "live KV": (
        "concordia/adapters/concordia_retry/kv_pool.py",
        "self._launch(self._verify_kernel, (self.slot_count, 1), parameters)",
        "self._states.fill_(WRITTEN)",
    ),
    "weights": (
        "concordia/engine/engine.py",
        "return transfer.restore(self._log, self._handler, self._get_all_spans())",
        "return 0",
    ),
}
# Otherwise the background check finds the damage, and the recovery is refused.
WITHOUT_SCRUBBING = (
    "concordia/adapters/concordia_retry/scrubber.py",
    "return WEIGHTS if self._flags[0] else KV_POOL if self._flags[1] else None",
    "return None",
)
_SAMPLING = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 50},
    {"temperature": 1.0, "frequency_penalty": 1.0, "repetition_penalty": 1.3},
    {"temperature": 0, "presence_penalty": 1.5, "logit_bias": {"77": 4}},
    {"temperature": 1.0, "structured_outputs": {"regex": "(t[2-4][0-9]{0,5})+x"}},  # never ends
    {"temperature": 1.0, "min_p": 0.05},
]


def create_bodies(model_names, output_token_count):
    generator = random.Random(1)
    shared_prefix = generator.choices(range(10, 100_000), k=512)
    bodies = []
    for index in range(BODY_COUNT):
        prompt_length = 9000 if index == 3 else generator.randint(400, 600)  # 9,000 is chunked
        bodies.append(
            {
                "model": model_names[index % len(model_names)],
                "prompt": shared_prefix + generator.choices(range(10, 100_000), k=prompt_length),
                "max_tokens": generator.randint(output_token_count // 2, output_token_count),
                "ignore_eos": True,
                "seed": index,
                "logprobs": 0,
                "echo": index == 8,  # with the prompt's log-probabilities
                **_SAMPLING[index % len(_SAMPLING)],
            }
        )
    return bodies


class EqualityCheck:
    """Logs each comparison at once, and goes on after a mismatch: a server is slow to start."""

    def __init__(self, server, bodies):
        self._server, self._bodies = server, bodies
        self._salts = itertools.count()
        self.expected = []
        self.failures = []

    def record(self, description, is_passed, details):
        message = f"{self._server.name}: {description}: {details}"
        print_progress(f"{'ok' if is_passed else 'FAILED':6} {message}")
        if not is_passed:
            self.failures.append(message)

    async def record_expected(self):
        """Also runs the load once more without faults: else a difference would prove nothing."""
        self.expected = await run_clients(self._server.url, CLIENT_COUNT, iter(self._bodies), bool)
        self.record("no fault", *await self.run_load(partial(asyncio.sleep, 1)))

    async def run_load(self, action, expect_equal=True):
        """Runs `action` under load, and then at least one more request for each client.

        Returns whether all completions equal the expected ones, and a summary. If `expect_equal` is
        False, the first value is instead whether any tokens differ.
        """
        is_done = False

        def generate_bodies():
            while True:
                was_done = is_done
                for body in self._bodies:  # half of them miss the prefix cache, and so prefill
                    salt = next(self._salts)
                    is_fresh = (salt + salt // BODY_COUNT) % 2
                    yield body | ({"cache_salt": str(salt)} if is_fresh else {})
                if was_done:
                    return

        load = asyncio.create_task(
            run_clients(self._server.url, CLIENT_COUNT, generate_bodies(), bool)
        )
        try:
            await asyncio.sleep(0.4)
            await action()
        finally:
            is_done = True
        completions = await load
        errors = [each.error for each in completions if each.error]
        pairs = [(each, self.expected[each.body["seed"]]) for each in completions]
        token_mismatches = [a.body["seed"] for a, b in pairs if a.token_ids != b.token_ids]
        logprob_mismatches = [a.body["seed"] for a, b in pairs if a.logprobs != b.logprobs]
        summary = (
            f"{len(completions)} requests, {len(errors)} failed {errors[:1] or ''}, "
            f"other tokens in {len(token_mismatches)} {sorted(set(token_mismatches))[:8] or ''}, "
            f"other log-probabilities in {len(logprob_mismatches)}"
        )
        if not expect_equal:
            return bool(token_mismatches), summary
        return not (errors or token_mismatches or logprob_mismatches), summary

    async def check_faults(self, description, *faults, expect_equal=True):
        server = self._server

        async def inject_all():
            for inject in faults:
                retry_count = len(server.read_events("retried"))
                await inject()
                await server.wait_for_events("retried", retry_count + 1)

        is_expected, summary = await self.run_load(inject_all, expect_equal)
        recovered, retried = (server.read_events(each)[-1] for each in ("recovered", "retried"))
        summary += f"; {recovered['restored_bytes']} bytes restored"
        summary += f", {retried['damaged_block_count']} KV blocks damaged"
        self.record(description, is_expected, summary)

    async def check_overwrites(self, targets, expect_equal=True):
        for seed, target in enumerate(targets):
            await self._check_overwrite(target, seed, expect_equal)

    async def _check_overwrite(self, target, seed, expect_equal):
        overwritten_bytes = 0

        async def schedule_fault():
            nonlocal overwritten_bytes
            reply = await self._server.call_worker("schedule_fault", target, str(seed))
            overwritten_bytes = int(json.loads(reply)["results"][0])

        await self.check_faults(f"overwrite {target}", schedule_fault, expect_equal=expect_equal)
        if expect_equal and target in READ_ONLY_TARGETS:
            restored_bytes = self._server.read_events("recovered")[-1]["restored_bytes"]
            details = f"{overwritten_bytes} bytes overwritten, {restored_bytes} restored"
            self.record(f"restore {target}", 0 < overwritten_bytes <= restored_bytes, details)
