"""What a standby builds before a fault, and what a dead instance releases after one."""

import pytest

from tests.conftest import wait_until

SNAPSHOT_RING_BYTES = 16 << 20
LOW_MEMORY, SPARE_MEMORY = str(2 << 30), str(16 << 30)  # for `FAKE_MEMORY`
UNLOADED_COUNT = "ctypes.c_int.in_dll(cuda.library, 'fake_unloaded').value"
CAPTURE = """
    cuda.start(); stream = cuda.new("cuStreamCreate", 0)
    def capture(name, *values, shared=0):
        cuda.cuStreamBeginCapture(stream, 0)
        cuda.launch(name, *values, stream=stream, shared=shared)
        cuda.cuStreamEndCapture(stream, ctypes.byref(graph := ctypes.c_void_p()))
        return cuda.new("cuGraphInstantiateWithFlags", graph, 0)
    def wait_for_standby():
        cuda.cuMemGetInfo(ctypes.byref(ctypes.c_size_t()), ctypes.byref(ctypes.c_size_t()))
        time.sleep(0.1)
"""
# After the fault, each cuInit blocks until the FIFO at `path` has been opened and closed.
FAULT_IN_STEP = """
    import os
    from concordia_retry import shim
    shim.enable_step_retry(); cuda.start(); state = buffer(1000)
    cuda.function("fill", from_library=True)
    assert shim.save_baseline([])
    cuda.cuMemGetInfo(ctypes.byref(ctypes.c_size_t()), ctypes.byref(ctypes.c_size_t()))
    def fault_in_step():
        shim.quick_library.concordia_begin_step(); fault(); cuda.cuCtxSynchronize()
        shim.acknowledge_faults(); shim.quick_library.concordia_end_step()
    assert not shim.is_standby_pending()
    os.mkfifo(path); os.environ["FAKE_INIT_FILE"] = path
    fault_in_step()
"""


def test_each_graph_is_built_with_the_attributes_that_it_needs(start_program):
    program = start_program()
    program.execute(CAPTURE)
    program.execute("""
        executables, arguments = [], {"sleep": [0], "mix": [buffer(8), buffer(8), 8, 1]}
        for name, size in ("sleep", 64 << 10), ("sleep", 96 << 10), ("mix", 64 << 10):
            cuda.cuFuncSetAttribute(cuda.function(name), 8, size)
            executables.append(capture(name, *arguments[name], shared=size))
            wait_for_standby()
        for _ in range(2):
            fault(); cuda.cuCtxSynchronize()
            for each in executables: cuda.cuGraphLaunch(each, stream)
            cuda.cuCtxSynchronize()
    """)
    wait_until(lambda: len(program.events("recovered")) == 2)


def test_a_dead_instance_destroys_its_executables_once(start_program):
    program = start_program()
    program.execute(CAPTURE)
    program.execute("""
        executables = [capture("sleep", 0) for _ in range(3)]
        cuda.cuGraphExecDestroy(executables.pop())
        fault(); cuda.cuCtxSynchronize(); wait_for_standby()
        cuda.cuGraphLaunch(executables[0], stream); cuda.cuGraphExecDestroy(executables[0])
    """)
    assert program("ctypes.c_int.in_dll(cuda.library, 'fake_destroyed_executables').value") == 3


def test_a_dead_instance_unloads_its_libraries_and_kernel_names_stay_valid(start_program):
    program = start_program()
    program.execute("""
        cuda.start()
        kernel = cuda.function("fill", from_library=True)
        name = cuda.new("cuKernelGetName", kernel)
        fault(); cuda.cuCtxSynchronize()
    """)
    wait_until(lambda: program(UNLOADED_COUNT))
    assert program("ctypes.string_at(name).decode()") == "fill"
    assert program("cuda.new('cuKernelGetName', kernel) == name")


@pytest.mark.parametrize("can_open", [True, False])
def test_the_standby_is_pending_until_its_rebuild_ends(start_program, tmp_path, can_open):
    program = start_program(FAKE_MEMORY=LOW_MEMORY)
    program.execute(f"path = '{tmp_path}/fifo'")
    program.execute(FAULT_IN_STEP)
    assert program("fifo = open(path, 'w'); shim.is_standby_pending()")
    if not can_open:
        program.execute(f"os.environ['FAKE_UNPINNABLE_SIZE'] = '{SNAPSHOT_RING_BYTES}'")
    program.execute("fifo.close()")
    wait_until(lambda: not program("shim.is_standby_pending()"))


def test_a_disabled_standby_is_never_pending(start_program, tmp_path):
    program = start_program(CONCORDIA_STANDBY="false")
    program.execute(f"path = '{tmp_path}/fifo'")
    program.execute(FAULT_IN_STEP.replace("os.mkfifo(path); ", ""))
    assert not program("shim.is_standby_pending()")
    program.wait_for("recovered")


@pytest.mark.parametrize("has_spare_memory", [True, False])
def test_a_dead_instance_is_closed_last_only_with_spare_memory(
    start_program, tmp_path, has_spare_memory
):
    program = start_program(FAKE_MEMORY=SPARE_MEMORY if has_spare_memory else LOW_MEMORY)
    program.execute(f"path = '{tmp_path}/fifo'")
    program.execute(FAULT_IN_STEP)
    assert program(f"fifo = open(path, 'w'); {UNLOADED_COUNT}") == (0 if has_spare_memory else 1)
    program.execute("fifo.close()")
    wait_until(lambda: not program("shim.is_standby_pending()"))
    assert program(UNLOADED_COUNT) == 1


def test_a_failed_rebuild_is_repeated_after_the_deferred_close(start_program, tmp_path):
    program = start_program(FAKE_MEMORY=SPARE_MEMORY)
    program.execute(f"path = '{tmp_path}/fifo'")
    program.execute(FAULT_IN_STEP)
    program.execute(f"""
        fifo = open(path, "w"); os.environ["FAKE_UNPINNABLE_SIZE"] = "{SNAPSHOT_RING_BYTES}"
        fifo.close()
    """)
    wait_until(lambda: program(UNLOADED_COUNT))
    program.execute("del os.environ['FAKE_UNPINNABLE_SIZE']; open(path, 'w').close()")
    wait_until(lambda: not program("shim.is_standby_pending()"))
    program.execute("fault_in_step()")  # without a standby, this would block on the FIFO
    wait_until(lambda: len(program.events("recovered")) == 2)
    program.execute("open(path, 'w').close()")


def test_consecutive_faults_with_deferred_closes_keep_memory_and_close_the_first_instance(
    start_program, tmp_path
):
    program = start_program(FAKE_MEMORY=SPARE_MEMORY)
    program.execute(CAPTURE + "    executable = capture('sleep', 0)\n")
    program.execute(f"path = '{tmp_path}/fifo'")
    program.execute(FAULT_IN_STEP.replace("os.mkfifo(path); ", "").replace("cuda.start(); ", ""))
    expected = program("contents(state, 1000)")
    program.execute("for _ in range(5): fault_in_step()")
    program.execute("cuda.cuGraphLaunch(executable, stream); cuda.cuCtxSynchronize()")
    assert program("contents(state, 1000)") == expected
    wait_until(lambda: not program("shim.is_standby_pending()"))
    assert program(UNLOADED_COUNT) == 1
    assert program("ctypes.c_int.in_dll(cuda.library, 'fake_destroyed_executables').value") == 1
    assert len(program.events("recovered")) == 6
