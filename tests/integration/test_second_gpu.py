"""Programs that compute on one GPU, and only query the others."""

import random

import pytest
from hypothesis import HealthCheck, Phase, given
from hypothesis import strategies as st

from tests.support.console_sources import ILLEGAL_ADDRESS, NO_CHECKPOINTS
from tests.support.scripts import generate_scripts, insert_faults
from tests.support.toolkit import seeded

IMPORT = "from tests.programs.second_gpu import *"
BUFFERS = "a, b = buffer(1000), buffer(1000, 5)"
MIX = "cuda.launch('mix', a, b, 1000, 7)"


@pytest.fixture
def start_pair(program_pair, monkeypatch):
    monkeypatch.setenv("FAKE_DEVICES", "3")

    def start_pair(**environment):
        pair = program_pair(**environment)
        pair.assert_same_result(IMPORT)
        return pair

    return start_pair


@pytest.mark.parametrize("device", [0, 2])
@pytest.mark.parametrize("seed", [0, 1])
def test_queries_of_other_gpus_keep_protection_across_random_faults(start_pair, device, seed):
    pair, generator = start_pair(FAKE_SEED=str(seed)), random.Random(seed)
    pair.assert_same_result("[query_device(each) for each in range(2)]")
    pair.assert_same_result(f"select_device({device}); cuda.start({device}); {BUFFERS}")
    for fault_count in range(1, 6):
        steps = [MIX] * 3 + [
            f"seen.append(query_device({generator.randrange(3)})); select_device({device})",
            f"cuda.cuCtxPushCurrent(contexts[1]); time.sleep({generator.random() / 30}); "
            "seen.append(describe_current_context()); cuda.new('cuCtxPopCurrent')",
            "fault(a, 4000)",
        ]
        generator.shuffle(steps)
        pair.assert_same_result(f"seen = []; {'; '.join(steps)}; seen, contents(a, 1000)")
        pair.assert_recovered(fault_count)


def test_random_scripts_on_a_gpu_that_protection_moved_to(start_pair):
    pair = start_pair()
    pair.assert_same_result("query_device(0); cuda.start(1); None")

    @seeded(
        max_examples=15,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def compare_results(data):
        steps = data.draw(generate_scripts())
        faulty_steps = data.draw(insert_faults(steps))
        assert pair.protected(f"script({faulty_steps})") == pair.baseline(f"script({steps})")

    compare_results()
    assert len(pair.protected.events("recovered")) >= 14


def test_a_thread_keeps_its_context_stack_across_a_recovery(start_pair):
    pair = start_pair()
    pair.assert_same_result(f"select_device(0); cuda.start(); {BUFFERS}; query_device(2)")
    pair.assert_same_result(
        "query_device(1); cuda.cuCtxPushCurrent(contexts[0]); cuda.cuCtxPushCurrent(contexts[2])"
    )
    pair.protected.checkpoint()
    pair.protected.operate("inject")
    pair.assert_recovered(1)
    pair.assert_same_result(
        "[(describe_current_context(), cuda.new('cuCtxPopCurrent') * 0) for _ in range(3)]"
    )


def test_the_state_of_idle_contexts_survives_a_recovery(start_pair):
    pair = start_pair()
    pair.assert_same_result(f"""
        select_device(0); cuda.start(); {BUFFERS}
        query_device(1); cuda.cuDevicePrimaryCtxSetFlags(1, 1)
        query_device(2); cuda.cuDevicePrimaryCtxReset(2)
        select_device(0); fault(a, 4000); cuda.cuCtxSynchronize()
        [get_context_state(device) for device in range(3)]
    """)
    pair.assert_recovered(1)
    pair.assert_same_result("""
        codes = [cuda.status("cuDevicePrimaryCtxRelease", 1) for _ in range(2)]
        fault(a, 4000); cuda.cuCtxSynchronize()
        codes, get_context_state(1), cuda.new("cuDevicePrimaryCtxRetain", 1) == contexts[1]
    """)
    pair.assert_recovered(2)


def test_each_context_keeps_the_runtimes_storage(start_pair):
    pair = start_pair()
    pair.assert_same_result(f"""
        select_device(0); destroyed, word = [], ctypes.c_void_p
        table = cuda.new("cuGetExportTable", bytes.fromhex("c693336e") + bytes(12))
        put, _, get = map(ctypes.CFUNCTYPE(ctypes.c_int), (word * 3).from_address(table))
        destroy = ctypes.CFUNCTYPE(None, word, word, word)(lambda *item: destroyed.append(item[2]))
        for device in range(3):
            select_device(device); put(None, word(7), word(40 + device), destroy)
        cuda.start(1); {BUFFERS}
    """)
    for count in (1, 2):
        pair.assert_same_result("""
            fault(); cuda.cuCtxSynchronize(); values = [word() for _ in range(3)]
            for device, value in enumerate(values):
                get(ctypes.byref(value), word(contexts[device]), word(7))
            [value.value for value in values], destroyed
        """)
        pair.assert_recovered(count)
    assert pair.protected("cuda.cuDevicePrimaryCtxReset(0); destroyed") == [40]


def test_pinned_memory_claims_no_gpu_and_outlives_the_context_that_it_moved_from(start_pair):
    pair = start_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        hosts = [(select_device(each), cuda.new("cuMemHostAlloc", 4000, 1))[1] for each in (0, 2)]
        cuda.start(1); {BUFFERS}
    """)
    pair.protected.execute("cuda.cuDevicePrimaryCtxReset(0); cuda.cuDevicePrimaryCtxReset(2)")
    pair.assert_same_result("""
        for host in hosts:
            cuda.launch("fill", host, 1000, 3); cuda.launch("mix", a, host, 1000, 1)
        cuda.cuCtxSynchronize(); fault(a, 4000); contents(a, 1000)
    """)
    pair.assert_recovered(1)


@pytest.mark.parametrize(
    "call",
    [
        "cuda.new('cuMemAlloc', 4000)",
        "cuda.new('cuStreamCreate', 0)",
        "cuda.launch('sleep', 1, style='kernel')",
        "cuda.new('cuModuleLoadData', b'.version 8.0')",
        "cuda.new('cuMemAllocAsync', 4000, 0)",
    ],
)
def test_state_on_a_second_gpu_ends_protection_and_the_program_works(start_pair, call):
    pair = start_pair()
    pair.assert_same_result(
        f"""
        select_device(0); cuda.start(); {BUFFERS}; fault(); cuda.cuCtxSynchronize()
        select_device(1); {call}; None
    """
    )
    assert "second GPU, 1, beside GPU 0" in pair.protected.wait_for("unprotected")["reason"]
    pair.assert_same_result(f"""
        other = cuda.new("cuMemAlloc", 4000); cuda.launch("fill", other, 1000, 2, style="kernel")
        result = contents(other, 1000); select_device(0); {MIX}; result, contents(a, 1000)
    """)


def test_protection_does_not_move_to_a_gpu_of_another_model(start_pair):
    pair = start_pair(FAKE_MIXED_MODELS="1")
    pair.assert_same_result(f"query_device(0); cuda.start(1); {BUFFERS}; contents(a, 1000)")
    reason = pair.protected.wait_for("unprotected")["reason"]
    assert "another model" in reason
    assert "CUDA_VISIBLE_DEVICES" in reason
    assert pair.protected("fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS


def test_threads_that_claim_different_gpus_at_once_each_get_their_own(start_pair):
    pair = start_pair()
    pair.assert_same_result("""
        from tests.programs.script import IMAGE
        [query_device(each) for each in range(3)]; results, barrier = {}, threading.Barrier(3)
        cuda.kernel_library = cuda.new("cuLibraryLoadData", IMAGE, None, None, 0, None, None, 0)
        def compute(device):
            select_device(device); barrier.wait(); address = cuda.new("cuMemAlloc", 4000)
            cuda.launch("fill", address, 1000, device, style="kernel")
            results[device] = contents(address, 1000)
        threads = [threading.Thread(target=compute, args=[device]) for device in range(3)]
        [each.start() for each in threads], [each.join() for each in threads]
        [results[device] for device in range(3)]
    """)
    assert "second GPU" in pair.protected.wait_for("unprotected")["reason"]
