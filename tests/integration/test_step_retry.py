"""The shim's and the supervisor's side of step retry, on the fake driver."""

import os
import random
import signal
import struct
import subprocess
import sys

import pytest

from concordia.commands import RUN
from concordia.engine.client import get_granule_mask
from concordia.errors import RequestRejectedError
from tests.conftest import stop_process, wait_until
from tests.fakes import fake_driver
from tests.support.console_sources import ILLEGAL_ADDRESS

MIB = 1 << 20
WEIGHT_WORDS, POOL_WORDS = MIB, 4 * MIB
FAULT_PENDING, BASELINE_STALE, PROTECTION_ENDED, LOG_FULL = 1, 2, 4, 8
START = f"""
    from concordia_retry import shim
    begin_step = shim.quick_library.concordia_begin_step
    end_step = shim.quick_library.concordia_end_step
    shim.enable_step_retry()
    cuda.start()
    weights, state = buffer({WEIGHT_WORDS}, 7), buffer(1000)
"""
SAVE_BASELINE = f"shim.save_baseline([(pool, {4 * POOL_WORDS})])"
HASH_WEIGHTS, HASH_STATE = f"contents(weights, {WEIGHT_WORDS})", "contents(state, 1000)"
MIX = "cuda.launch('mix', state, weights, 1000, 3)"
RESUME = "shim.acknowledge_faults(); end_step()"


@pytest.fixture
def start_server(start_program):
    """Starts a program that has weights, state, a KV pool and a baseline."""

    def start_server(allocate_pool=f"pool = buffer({POOL_WORDS}, 9)", **environment):
        program = start_program(**environment)
        program.execute(START)
        program.execute(allocate_pool)
        assert program(SAVE_BASELINE) is True
        return program

    return start_server


def test_the_baseline_holds_everything_but_the_pool(start_server):
    program = start_server()
    assert program.wait_for("checkpoint")["scanned_bytes"] < 4 * WEIGHT_WORDS + 8 * MIB
    status = program.status
    assert (status.level, status.state) == ("step retry", "protected")
    assert status.log_bytes < 4 * POOL_WORDS

    expected = program(f"{HASH_WEIGHTS}, {HASH_STATE}")
    assert program(SAVE_BASELINE) is True
    program.execute(f"begin_step(); {MIX}; cuda.launch('fill', pool, 10, 5); fault(weights, {MIB})")
    assert program(f"cuda.cuCtxSynchronize(); {RESUME}") == 0
    assert program(f"{HASH_WEIGHTS}, {HASH_STATE}") == expected
    assert program("list(cuda.read(pool, 8))") == list(struct.pack("2I", 5, 6))
    event = program.wait_for("recovered")
    assert (event["replayed"], event["restored_bytes"]) == (0, MIB + 4096)


def test_a_repair_restores_memory_and_is_reported_as_corruption(start_server):
    program = start_server()
    expected = program(HASH_WEIGHTS)
    program.execute("begin_step(); cuda.launch('fill', weights, 1, 5)")
    assert program("shim.start_repair('the weights'); shim.get_step_status()") & FAULT_PENDING
    program.execute(f"{RESUME}; shim.report_retry(1, 0, 0)")
    assert program(HASH_WEIGHTS) == expected
    fault = program.wait_for("fault")
    assert (fault["error"], fault["call"]) == ("SILENT_CORRUPTION", "the weights")
    assert "found corruption in the weights" in program.wait_for("incident")["summary"]


def test_steps_are_not_journaled_or_checkpointed(start_server):
    program = start_server()
    program.execute("big = ctypes.create_string_buffer(40 << 20); target = buffer(10 << 20)")
    assert program(SAVE_BASELINE) is True
    upload = "cuda.cuMemcpyHtoD(target, big, 40 << 20)"  # too large for the journal
    assert program(f"begin_step(); {upload}; {MIX}; time.sleep(0.3); end_step()") == 0
    program.wait_for("checkpoint", 2)
    assert len(program.events("checkpoint")) == 2
    assert len(program.events("gap")) == 1  # while it started


def test_the_rest_of_a_faulted_step_is_dropped(start_server):
    program = start_server()
    expected = program(HASH_STATE)
    program.execute("stream = cuda.new('cuStreamCreate', 1); graph = ctypes.c_void_p()")
    program.execute(f"""
        cuda.cuStreamBeginCapture(stream, 1)
        cuda.launch('fill', state, 1000, 1234, stream=stream)
        cuda.cuStreamEndCapture(stream, ctypes.byref(graph))
        executable = cuda.new('cuGraphInstantiateWithFlags', graph, 0)
        {SAVE_BASELINE}
    """)
    program.execute(f"""
        begin_step(); fault(); cuda.cuCtxSynchronize()
        {MIX}
        cuda.cuGraphLaunch(executable, stream)
        cuda.cuMemsetD8(state, 1, 100)
        cuda.cuMemcpyHtoD(state, b'12345678', 8)
        cuda.cuMemcpyDtoD(state, weights, 400)
        download = ctypes.create_string_buffer(b'stale', 5)
        cuda.cuMemcpyDtoH(download, weights, 5)
    """)
    assert program("list(download.raw), end_step()") == [[0] * 5, FAULT_PENDING]
    assert program(f"begin_step(), shim.acknowledge_faults(), {HASH_STATE}")[::2] == [1, expected]
    assert program(f"{MIX}; {HASH_STATE}") != expected


def test_work_between_steps_is_replayed(start_server):
    program = start_server()
    expected = program(f"cuda.launch('fill', weights, 1000, 99); {HASH_WEIGHTS}")
    assert program("begin_step()") == BASELINE_STALE
    program.execute(f"fault(weights, {MIB}); cuda.cuCtxSynchronize(); {RESUME}")
    assert program(HASH_WEIGHTS) == expected
    assert program.wait_for("recovered")["replayed"] == 2


def test_a_fault_between_steps_drops_nothing_and_waits_for_the_next_step(
    start_server, start_program
):
    baseline = start_program(protected=False)
    baseline.execute(f"cuda.start(); weights, state = buffer({WEIGHT_WORDS}, 7), buffer(1000)")
    program = start_server()
    assert program(f"fault(weights, 64); {MIX}; {HASH_STATE}") == baseline(f"{MIX}; {HASH_STATE}")
    assert program("begin_step()") & FAULT_PENDING
    assert program(SAVE_BASELINE) is False


@pytest.mark.parametrize("operation", ["inject", "inject-memory-loss"])
def test_injected_faults_in_a_row_are_recovered(start_server, operation):
    program = start_server()
    expected = program(f"begin_step(); {HASH_WEIGHTS}")
    for _ in range(3):
        program.operate(operation)
    program.wait_for("recovered", 3)
    assert program(f"shim.get_step_status(), shim.acknowledge_faults(), {HASH_WEIGHTS}")[::2] == [
        FAULT_PENDING,
        expected,
    ]


def test_a_pool_in_mapped_memory_is_excluded(start_server):
    program = start_server(f"""
        size = {4 * POOL_WORDS}
        pool = cuda.new('cuMemAddressReserve', size, 0, 0, 0)
        properties, access = (ctypes.c_int * 8)(1, 0, 1, 0), (ctypes.c_int * 3)(1, 0, 3)
        for offset in 0, size // 2:
            cuda.cuMemMap(pool + offset, size // 2, 0, cuda.new('cuMemCreate', size // 2, properties, 0), 0)
        cuda.cuMemSetAccess(pool, size, access, 1)
        cuda.launch('fill', pool, {POOL_WORDS}, 9)
    """)  # noqa: E501
    assert program.wait_for("checkpoint")["scanned_bytes"] < 4 * WEIGHT_WORDS + 8 * MIB
    expected = program(
        f"begin_step(); cuda.launch('fill', pool, {POOL_WORDS}, 5); contents(pool, 99)"
    )
    program.execute("fault(); cuda.cuCtxSynchronize(); shim.acknowledge_faults()")
    assert program("contents(pool, 99)") == expected


def test_a_fault_during_a_baseline_restores_the_previous_one(start_server):
    program = start_server()
    expected = program(f"begin_step(); result = {HASH_WEIGHTS}; end_step(); result")
    program.execute(
        f"begin_step(); cuda.launch('sleep', 200000); fault(weights, {MIB}); end_step()"
    )
    assert program(f"shim.save_baseline([(weights, {4 * WEIGHT_WORDS})])") is False
    assert program(f"shim.acknowledge_faults(); {HASH_WEIGHTS}") == expected


def test_a_stopped_supervisor_ends_protection_instead_of_delaying_each_baseline(start_server):
    program = start_server()
    with stop_process(program.status.supervisor_pid):
        assert program(SAVE_BASELINE) is False
        assert program("begin_step(); end_step()") & PROTECTION_ENDED


@pytest.mark.parametrize(
    ("size_mib", "shrink"),
    [
        (16, "cuda.cuMemFree(extra)"),
        (16, "cuda.cuMemsetD8(extra, 0, size)"),
        (160, "excluded.append((extra, size)); assert not shim.save_baseline(excluded)"),
    ],
)
def test_a_full_log_is_a_gap_until_the_baseline_fits(start_server, size_mib, shrink):
    program = start_server(CONCORDIA_LOG_BUDGET=f"{size_mib * 3 // 2}MiB")
    words, generator = size_mib * MIB // 4, random.Random(shrink)
    program.execute(f"size = {4 * words}; large, extra = buffer({words}, 1), buffer({words}, 2)")
    assert program(f"excluded = [(pool, {4 * POOL_WORDS})]; shim.save_baseline(excluded)") is False
    assert program("begin_step(); end_step()") == BASELINE_STALE | LOG_FULL
    assert "the log is full" in program.wait_for("gap", 2)["reason"]
    statuses = "{time.sleep(0.05) or shim.get_step_status() for _ in range(30)}"
    assert program(f"list({statuses})") == [BASELINE_STALE | LOG_FULL]  # across a failed retry
    program.execute(shrink)

    def run_step():  # each writes memory that the engine may be copying
        address = f"large + {4 * generator.randrange(words - 1000)}"
        return program(f"begin_step(); cuda.launch('mix', {address}, weights, 1000, 3); end_step()")

    wait_until(lambda: run_step() == BASELINE_STALE)
    assert program("shim.save_baseline(excluded), shim.get_step_status()") == [True, 0]
    hashes = f"{HASH_WEIGHTS}, contents(large, {words})"
    expected = program(f"begin_step(); {hashes}")
    program.execute("fault(large, size); cuda.cuCtxSynchronize(); shim.acknowledge_faults()")
    assert program(hashes) == expected


def test_a_baseline_fits_once_another_process_frees_the_budget(start_program):
    program = start_program(CONCORDIA_LOG_BUDGET="64MiB")
    source = "from tests.programs.console import *; cuda.start(); buffer(10 << 20); input()"
    program.execute(f"""
        import subprocess, sys
        child = subprocess.Popen([sys.executable, "-c", {source!r}], stdin=subprocess.PIPE)
    """)
    wait_until(lambda: any(each.log_bytes > 40 * MIB for each in program.client.get_status()))
    program.execute(START)
    assert program("buffer(8 << 20); shim.save_baseline([])") is False
    program.execute("child.communicate(b'\\n'); None")
    wait_until(lambda: program("shim.get_step_status()") == BASELINE_STALE)
    assert program("shim.save_baseline([]), shim.get_step_status()") == [True, 0]


def test_a_fault_while_the_log_is_full_is_refused(start_server):
    program = start_server(CONCORDIA_LOG_BUDGET="24MiB")
    assert program(f"buffer(8 << 20); {SAVE_BASELINE}") is False
    assert program("begin_step(); fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert "raise CONCORDIA_LOG_BUDGET" in program.wait_for("refused")["reason"]


def test_a_new_engine_process_keeps_the_coverage(start_server):
    program = start_server()
    os.kill(program.status.engine_pid, signal.SIGKILL)
    expected = program(
        f"begin_step(); cuda.launch('fill', pool, 9, 5); {HASH_WEIGHTS}, contents(pool, 9)"
    )
    program.execute("fault(weights, 64); cuda.cuCtxSynchronize(); shim.acknowledge_faults()")
    assert program(f"{HASH_WEIGHTS}, contents(pool, 9)") == expected


def test_pinned_memory_works_after_each_recovery(start_server):
    program = start_server()
    for value in range(3):
        program.execute("begin_step(); cuda.cuMemFreeHost(cuda.new('cuMemHostAlloc', 4096, 0))")
        program.execute("pinned = globals().get('pinned') or cuda.new('cuMemHostAlloc', 4096, 0)")
        program.execute("fault(); cuda.cuCtxSynchronize(); shim.acknowledge_faults()")
        program.execute(f"cuda.launch('fill', pinned, 1, {value + 5}); cuda.cuCtxSynchronize()")
        assert program("end_step(), ctypes.c_uint32.from_address(pinned).value") == [0, value + 5]


def test_module_variables_are_restored_and_a_step_that_writes_one_opens_a_gap(start_server):
    program = start_server()
    program.execute("counter = cuda.new('cuModuleGetGlobal', None, cuda.module, b'counter')")
    count = "cuda.launch('count', state); cuda.read(state, 1)[0]"
    assert program(f"begin_step(); {count}") == 101
    assert program(f"end_step(); {SAVE_BASELINE}") is True
    assert program(f"begin_step(); {count}") == 102
    assert program(f"fault(); cuda.cuCtxSynchronize(); shim.acknowledge_faults(); {count}") == 102
    program.execute("cuda.cuMemsetD32(counter, 5, 1)")
    assert program("end_step()") == BASELINE_STALE
    assert program("begin_step(); fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert "module variable" in program.wait_for("refused")["reason"]


def test_allocated_bytes_follow_the_programs_allocations(start_server):
    program = start_server()
    before = program("shim.get_allocated_bytes()")
    assert before == 4 * (WEIGHT_WORDS + POOL_WORDS) + 4096
    assert program(f"extra = buffer({MIB}); shim.get_allocated_bytes()") == before + 4 * MIB
    assert program("cuda.cuMemFree(extra); shim.get_allocated_bytes()") == before


def test_a_step_that_hangs_is_ended(start_server):
    program = start_server(CONCORDIA_HANG_TIMEOUT="0.5s")
    program.execute("time.sleep(1); flag = ctypes.c_uint32(); begin_step()")
    program.execute("cuda.launch('hang_once', ctypes.addressof(flag)); cuda.cuCtxSynchronize()")
    assert program("end_step()") == FAULT_PENDING
    assert len(program.events("stalled")) == 1


def test_the_adapters_reports_become_events(start_server):
    program = start_server()
    program.execute(
        "begin_step(); fault(); cuda.cuCtxSynchronize(); shim.report_retry(2500000, 32, 4)"
    )
    event = program.wait_for("retried")
    assert (event["total_ms"], event["request_count"], event["damaged_block_count"]) == (2.5, 32, 4)
    assert program("shim.refuse_retry('no copy'); end_step()") & PROTECTION_ENDED
    assert "cannot recover from CUDA_ERROR_ILLEGAL_ADDRESS: no copy" in program.stderr


def test_the_kv_handler_is_compiled_for_a_layout(start_server):
    program = start_server()
    program.execute("""
        names = 'LAYER_COUNT HEAD_COUNT HEAD_VECTORS HEAD_STRIDE TOKEN_STRIDE BLOCK_STRIDE'.split()
        macros = dict.fromkeys(names, 8)
        try:
            shim.compile_kv_handler(json.dumps(macros))
        except Exception as error:
            message = str(error)
        cubin = shim.compile_kv_handler(json.dumps(macros | {'BLOCK_TOKENS': 16}))
    """)
    assert "does not compile" in program("message")
    assert program("cubin[1:4].decode(), b'concordia_verify_kv' in cubin") == ["ELF", True]
    assert program.status.state == "protected"


def test_checkpoint_and_suspend_are_refused(start_server):
    program = start_server()
    for operation in ("checkpoint", "suspend"):
        with pytest.raises(RequestRejectedError, match="step retry"):
            program.operate(operation)


@pytest.mark.parametrize("was_enabled", [False, True])
def test_an_unsupported_engine_gets_exact_replay(start_program, start_server, was_enabled):
    if was_enabled:
        program = start_server()
        program.execute(
            "pinned = cuda.new('cuMemHostAlloc', 4096, 0); shim.disable_step_retry('why')"
        )
    else:
        program = start_program()
        program.execute(START.replace("enable_step_retry()", "disable_step_retry('why')"))
        program.execute(f"pool = buffer({POOL_WORDS}, 9)")
    wait_until(lambda: "using exact replay, not step retry: why" in program.stderr)
    program.checkpoint()
    assert program.status.level == "exact replay"
    expected = program("contents(pool, 1000)")
    assert program("begin_step(); fault(pool, 4000); contents(pool, 1000)") == expected
    assert program("end_step()") == PROTECTION_ENDED


def test_the_adapter_is_found_through_its_entry_point(start_program):
    program = start_program(PYTHONPATH="/first", VLLM_PLUGINS="other")
    program.execute("import os; from importlib.metadata import entry_points")
    plugins = "[each.load().__name__ for each in entry_points(group='vllm.general_plugins')]"
    assert program(plugins) == ["register_plugin"]
    assert program("os.environ['PYTHONPATH'].split(':')[0]") == "/first"
    assert program("os.environ['VLLM_PLUGINS']") == "other,concordia"


def test_a_granule_is_masked_only_if_the_range_holds_all_of_it():
    base = 0x2000_0000_0000
    assert get_granule_mask(range(base + 2 * MIB, base + 6 * MIB)) == 0b0110
    assert get_granule_mask(range(base + 1, base + 6 * MIB - 1)) == 0b0010
    assert get_granule_mask(range(base + 1, base + 2)) == 0


@pytest.mark.parametrize("setting", ["-uPYTHONPATH", "PYTHONPATH=", "PYTHONPATH=/app:"])
def test_the_adapter_is_found_behind_wrappers_that_replace_the_path(setting):
    source = "import os, concordia_vllm; print(os.environ['PYTHONPATH'].count('adapters'))"
    wrappers = ["env", setting, "bash", "-c", '"$@"; true', "bash"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(fake_driver.build())}
    command = [*RUN, "--", *wrappers, sys.executable, "-S", "-c", source]
    assert subprocess.check_output(command, env=environment) == b"1\n"


@pytest.mark.parametrize(("plugins", "expected"), [("", ""), ("other", "other,concordia")])
def test_sglang_finds_its_adapter_whatever_plugins_it_is_limited_to(plugins, expected):
    source = """
import importlib.metadata, os
(entry_point,) = importlib.metadata.entry_points(group="sglang.srt.plugins")
entry_point.load()()
print(entry_point.name, os.environ["SGLANG_PLUGINS"])"""
    variables = {"LD_LIBRARY_PATH": str(fake_driver.build()), "SGLANG_PLUGINS": plugins}
    command = [*RUN, "--", sys.executable, "-S", "-c", source]
    output = subprocess.check_output(command, env=os.environ | variables, text=True)
    assert output == f"concordia {expected}\n"


def test_the_adapter_calls_the_driver_through_the_shim(start_server):
    program = start_server()
    fill = (
        "shim.get_driver_function('cuMemsetD8_v2')(ctypes.c_uint64(state), 1, ctypes.c_size_t(8))"
    )
    assert program(f"{fill}; shim.get_step_status()") == BASELINE_STALE  # it was journaled
