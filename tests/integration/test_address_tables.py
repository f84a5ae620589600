"""Device memory that holds the addresses of module variables, which move in a recovery."""

import random

import pytest

from tests.support.console_sources import ILLEGAL_ADDRESS, NO_CHECKPOINTS

SETUP = """
    from struct import pack
    from tests.programs.script import IMAGE
    cuda.start(); variables = b".global .u32 counter; .global .u32 idle0; .global .u64 table[2];"
    cuda.module = cuda.new("cuModuleLoadData", IMAGE + variables)
    state, table = buffer(2), buffer(4096)
    def run_step(step):
        cuda.launch("follow_address", state, table, step % 2); cuda.launch("count", state + 4)
        return cuda.read(state, 8).hex()
"""
PUBLISHERS = {
    "kernel": 'cuda.launch("publish_addresses", table)',
    "variable": 'table = 0; cuda.launch("publish_addresses", table)',
    "upload": """cuda.cuMemcpyHtoD(table, pack("2Q", *(
        cuda.new("cuModuleGetGlobal", None, cuda.module, name) for name in (b"counter", b"idle0")
    )), 16)""",
}


@pytest.mark.parametrize("publisher", PUBLISHERS)
@pytest.mark.parametrize("seed", range(2))
def test_kernels_follow_a_table_across_random_faults(program_pair, publisher, seed):
    pair, generator = program_pair(FAKE_SEED=str(seed)), random.Random(seed)
    pair.assert_same_result(SETUP)
    pair.assert_same_result(PUBLISHERS[publisher])
    pair.protected.checkpoint()
    for step in range(6):
        calls = [f"run_step({step + i})" for i in range(3)]
        calls += ["fault(table, 16)", f"time.sleep({generator.random() / 20})"]
        generator.shuffle(calls)
        pair.assert_same_result(f"{', '.join(calls)}, run_step(0)")
    # A recovery that replays no use of the table does not find it, and one more fault follows.
    pair.protected.wait_for("recovered", 6)
    assert len(pair.protected.events("fault")) <= 7
    assert not pair.protected.events("refused", "unprotected")


def test_a_table_is_relocated_in_each_recovery_from_the_same_checkpoint(program_pair):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(SETUP)
    pair.assert_same_result(PUBLISHERS["kernel"])
    pair.protected.checkpoint()
    for count in (1, 2, 3):
        pair.assert_same_result("run_step(0), fault(state, 8), run_step(1)")
        pair.assert_recovered(count)
    pair.protected.operate("suspend")
    pair.protected.operate("resume")
    pair.assert_same_result("run_step(0), run_step(1)")
    pair.assert_same_result(
        "cuda.cuModuleUnload(cuda.module); cuda._functions.clear(); cuda.start(); None"
    )
    pair.protected.checkpoint()
    pair.assert_same_result("fault(state, 8); cuda.read(state, 8).hex()")
    pair.assert_recovered(4)


@pytest.mark.parametrize("publisher", PUBLISHERS)
def test_a_table_that_is_first_used_after_several_recoveries(program_pair, publisher):
    pair = program_pair()
    pair.assert_same_result(SETUP)
    pair.assert_same_result(PUBLISHERS[publisher])
    for _ in range(4):
        pair.protected.checkpoint()
        pair.assert_same_result("fault(state, 8); cuda.read(state, 8).hex()")
    pair.assert_same_result("run_step(0), run_step(1)")
    pair.assert_recovered(5)


def test_an_address_that_is_not_found_causes_a_refusal_with_advice(program_pair):
    program = program_pair(**NO_CHECKPOINTS).protected
    program.execute(SETUP)
    program.execute("[cuda.launch('publish_addresses', table + offset) for offset in (0, 8192)]")
    program.checkpoint()
    work = "cuda.launch('follow_address', state, table, 1024); fault(); cuda.cuCtxSynchronize()"
    assert program(work) == ILLEGAL_ADDRESS
    refusal = program.wait_for("refused")
    assert "__device__ variables" in refusal["reason"]
    assert refusal["kernel"] == "follow_address"
