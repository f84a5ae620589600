"""A transformers model gives a plain process's logits across faults."""

import os
import random
import signal
import time

import pytest

from tools.benchmark.workloads import decoding

pytestmark = pytest.mark.requires("torch", "transformers")


def start_pair(harness, *flags):
    baseline = decoding.start_small_decoder(harness, "plain", False, *flags)
    protected = decoding.start_small_decoder(harness, "protected", True, *flags)
    decoding.warm_up([baseline, protected])
    return baseline, protected


def test_injected_faults_and_faults_that_overwrite_weights_or_kv(harness):
    list(decoding.run_with_faults(*start_pair(harness, "--faults")))


def test_eager_attention_and_graphs(harness):
    baseline, protected = start_pair(harness, "--attention=eager")
    for seed, mode in enumerate(["greedy", "sampled", "graph", "graph"]):
        decoding.run_with_fault(baseline, protected, seed, mode)
    decoding.require_recoveries(protected, 4)


def test_sigkill_of_the_engine_and_then_of_the_supervisor(harness):
    def run_with_sigkill(pid, seed):
        job = decoding.create_job(seed, decoding.TOKEN_COUNT)
        expected = baseline.request(job)
        protected.send(job)
        time.sleep(random.uniform(0.1, 0.8) * expected["seconds"])
        os.kill(pid, signal.SIGKILL)
        assert protected.receive()["digest"] == expected["digest"]

    baseline, first = start_pair(harness)
    decoding.warm_up([second := decoding.start_small_decoder(harness, "second", True)])
    for seed, protected in enumerate([first, second]):
        run_with_sigkill(protected.wait_until_protected().engine_pid, seed)
        decoding.run_with_fault(baseline, protected, seed, "greedy")
        run_with_sigkill(protected.wait_until_protected().supervisor_pid, seed)
