"""What inference engines do with the driver API. Usage: inference.py MODE DIRECTORY [NCCL_ID]

Each `set_up_MODE` returns a step, which takes its index and must change `state`.
"""

import ctypes
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from struct import pack

from concordia import Session
from concordia.commands.doctor.nccl_job import load_nccl
from jit_handlers.compiler import compile_cached
from jit_handlers.device import get_architecture
from tests.gpu.programs.steps import serve
from tests.programs.console import buffer, cuda
from tests.programs.graphs import attach_to_capture, capture_graph, instantiate_graph
from tests.programs.nccl import Nccl
from tests.programs.second_gpu import query_device, select_device
from tools.fuzz.session import DLPackArray

WORD_COUNT, SIZE, MIB = 256, 1024, 1 << 20  # the first two describe `state`
mode, directory, *nccl_id = sys.argv[1:]
state = stream = side_stream = image = None


def allocate_pinned(size):
    address = cuda.new("cuMemHostAlloc", size, 2)
    ctypes.memset(address, 1, size)
    return address


def mix(destination, source, **options):
    cuda.launch("mix", destination, source, WORD_COUNT, 1, **{"stream": stream} | options)


def capture(*calls):
    executable = instantiate_graph(capture_graph(stream, *calls))
    return lambda: cuda.cuGraphLaunch(executable, stream)


def set_up_pinned_history():
    history = allocate_pinned(2 * MIB)

    def step(index):
        ctypes.memset(row := history + index % 2048 * SIZE, index, 64)
        mix(state, row)
        mix(row, state)

    return step


def set_up_pinned_in_graph():
    history = allocate_pinned(2 * MIB)
    launch_graph = capture(lambda: mix(state, history), lambda: mix(history, state))
    return lambda index: (ctypes.memset(history, index, 64), launch_graph())


def set_up_pinned_table():
    pools, table = [allocate_pinned(MIB) for _ in range(2)], cuda.new("cuMemAlloc", 16)
    cuda.cuMemcpyHtoDAsync(table, pack("2Q", *pools), 16, stream)
    return lambda index: cuda.launch("follow_address", state, table, index % 2, stream=stream)


def set_up_graph_nodes():
    source, result = allocate_pinned(SIZE), allocate_pinned(SIZE)
    inputs, event = cuda.new("cuMemAlloc", SIZE), cuda.new("cuEventCreate", 2)
    launch_copies = capture(
        lambda: cuda.cuMemcpyHtoDAsync(inputs, source, SIZE, stream),
        lambda: mix(state, inputs),
        lambda: cuda.cuMemcpyDtoHAsync(result, state, SIZE, stream),
    )
    launch_record = capture(
        lambda: mix(inputs, state),
        lambda: cuda.cuEventRecordWithFlags(event, stream, 1),
        lambda: attach_to_capture(stream, 1),
    )

    def step(_):
        ctypes.memmove(source, result, SIZE)
        launch_copies()
        launch_record()
        cuda.cuStreamWaitEvent(side_stream, event, 0)
        mix(state, inputs, stream=side_stream)

    return step


def set_up_kv_offload():
    block_size, block_count, slot_count = 64 << 10, 8, 16
    slot_size = block_size * block_count
    ring, stored, loaded = (
        allocate_pinned(slot_count * slot_size),
        *map(buffer, [slot_size // 4] * 2),
    )

    def copy_blocks(destination, source):
        offsets = range(0, slot_size, block_size)
        cuda.copy_batch(stream, [(destination + i, source + i, block_size) for i in offsets])

    def step(index):
        mix(stored, state)
        copy_blocks(ring + index % slot_count * slot_size, stored)
        copy_blocks(loaded, ring + (index + 1) % slot_count * slot_size)
        mix(state, loaded)

    return step


def set_up_enumerated_kernels_and_stream_waits():
    library = cuda.new("cuLibraryLoadData", image, None, None, 0, None, None, 0)
    kernels = (ctypes.c_uint64 * cuda.new("cuLibraryGetKernelCount", library))()
    cuda.cuLibraryEnumerateKernels(kernels, len(kernels), library)
    for kernel in kernels:
        name = ctypes.string_at(cuda.new("cuKernelGetName", kernel)).decode()
        cuda._functions[name, True] = kernel
    flag, hidden = buffer(1, 0), buffer(WORD_COUNT)

    def step(index):
        mix(hidden, state, style="kernel")
        cuda.cuStreamWriteValue32(stream, flag, index + 1, 0)
        cuda.cuStreamWaitValue32(side_stream, flag, index + 1, 0)
        mix(state, hidden, stream=side_stream, style="kernel")

    return step


def set_up_image_upload():
    pixels, size = ctypes.create_string_buffer(45 * MIB), 45 * MIB
    images = cuda.new("cuMemAlloc", size)

    def step(index):
        ctypes.memset(ctypes.addressof(pixels) + (offset := index % 45 * MIB), index, SIZE)
        cuda.cuMemcpyHtoDAsync(images, pixels, size, stream)
        mix(state, images + offset)

    return step


def set_up_remapped_weights():
    size = 64 * MIB
    weights, saved = cuda.new("cuMemAddressReserve", size, 0, 0, 0), allocate_pinned(size)

    def load_weights():
        memory = cuda.new("cuMemCreate", size, pack("4i16x", 1, 0, 1, 0), 0)
        cuda.cuMemMap(weights, size, 0, memory, 0)
        cuda.cuMemRelease(memory)
        cuda.cuMemSetAccess(weights, size, pack("3i", 1, 0, 3), 1)
        cuda.cuMemcpyHtoDAsync(weights, saved, size, stream)

    def step(index):
        if index % 50 == 49:
            cuda.cuMemcpyDtoH(saved, weights, size)
            cuda.cuMemUnmap(weights, size)
            load_weights()
        mix(weights, state)
        mix(state, weights)

    load_weights()
    return step


def set_up_streaming_threads():
    size, pool = 8 * MIB, ThreadPoolExecutor(4, initializer=select_device, initargs=(0,))
    channels = [
        (cuda.new("cuStreamCreate", 1), allocate_pinned(size), cuda.new("cuMemAlloc", size))
        for _ in range(4)
    ]

    def transfer(own_stream, host, device):
        cuda.cuMemcpyHtoDAsync(device, host, size, own_stream)
        mix(device, state, stream=own_stream)
        cuda.cuMemcpyDtoHAsync(host, device, size, own_stream)
        cuda.cuStreamSynchronize(own_stream)
        return device

    return lambda _: [
        mix(state, each) for each in list(pool.map(transfer, *zip(*channels, strict=True)))
    ]


def set_up_variable_table():
    cuda.launch("publish_addresses", table := cuda.new("cuMemAlloc", 16), stream=stream)
    return lambda index: cuda.launch("follow_address", state, table, index % 2, stream=stream)


def set_up_second_gpu():
    return lambda _: (query_device(1), select_device(0), mix(state, state))


def set_up_session():
    session = Session(Path(directory, str(os.getpid())))
    session.register("state", DLPackArray(state, (SIZE,), gpu=True))

    def step(index):
        mix(state, state)
        dirty_bytes = session.checkpoint({"step": index}, stream=stream).wait().dirty_bytes
        cuda.launch("mix", state, state, 1, dirty_bytes, stream=stream)

    return step


def set_up_two_ranks():
    """Rank 0 starts rank 1 on the same GPU, which NCCL allows if their host ids differ."""
    os.environ.update(
        NCCL_HOSTID=f"rank-{len(nccl_id)}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1"
    )
    load_nccl()
    nccl = Nccl()
    if nccl_id:
        comm, peer = nccl.join(*nccl_id, 2, 1), None
    else:
        command = [*sys.orig_argv, created_id := nccl.create_id()]
        peer = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
        comm = nccl.join(created_id, 2, 0)

    def step(_):
        if peer:
            peer.stdin.write(b"0\n")
        mix(state, state)
        nccl.all_reduce(comm, state, WORD_COUNT, stream)

    return step


def set_up():
    global state, stream, side_stream, image
    cuda.cuInit(0)
    image = compile_cached(
        Path(__file__).with_suffix(".cu"), get_architecture(0), relocatable=False
    ).cubin
    select_device(int(mode == "second_gpu"))
    select_device(0)
    cuda.module = cuda.new("cuModuleLoadData", image)
    stream, side_stream = (cuda.new("cuStreamCreate", 1) for _ in range(2))
    state, indices = buffer(WORD_COUNT), itertools.count()
    step = globals()[f"set_up_{mode}"]()

    def run_step(_):
        cuda.cuCtxSynchronize()
        step(next(indices))
        cuda.cuCtxSynchronize()
        return cuda.read(state, SIZE)

    return run_step


if __name__ == "__main__":
    serve(set_up)
    os._exit(0)  # the driver may call a user object's Python destructor at exit
