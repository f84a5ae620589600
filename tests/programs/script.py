"""Runs a JSON list of steps through the driver API and prints all that it observes.

Usage: script.py [FILE], or the steps on stdin. A step is `[name, *arguments]` for a method of
`Script`. Other test programs import `Cuda`.
"""

import ctypes
import hashlib
import json
import sys
import threading
import time
from struct import pack

NOT_READY = 600
PER_THREAD_STREAM = 2
THREAD_LOCAL_CAPTURE = 1
STREAM_ORDER = 1
WORD_BYTES = 4
IMAGE = b".version 8.0\n.target sm_90\n.address_size 64\n"


class CudaError(Exception):
    def __init__(self, call, code):
        super().__init__(f"{call} failed with {code}")
        self.call, self.code = call, code


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("dimensions", ctypes.c_uint * 6),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_char * 64),)


def to_argument(value):
    return ctypes.c_uint64(value) if isinstance(value, int) else value


class Cuda:
    """The driver as cudart reaches it. `cuda.cuInit(0)` raises `CudaError` if it fails.

    Calls have the names and signatures of CUDA 12.8, or else 13.0, with no `_v2`. Batched copies
    have those of 13.0. Handles and addresses are ints.
    """

    def __init__(self, library="libcuda.so.1", per_thread=False):
        self.library = ctypes.CDLL(str(library))
        self._flags = 2 if per_thread else 0
        self._entries = {}
        self._functions = {}

    def address(self, name, version=12080):
        found = ctypes.c_void_p()
        self.library.cuGetProcAddress_v2(
            name.encode(), ctypes.byref(found), version, to_argument(self._flags), None
        )
        return found.value

    def status(self, name, *args):
        """Returns the CUresult of the call."""
        if name not in self._entries:
            version = 13000 if name.endswith("BatchAsync") else 12080
            if not (address := self.address(name, version) or self.address(name, 13000)):
                raise AttributeError(name)
            self._entries[name] = ctypes.CFUNCTYPE(ctypes.c_int)(address)
        return self._entries[name](*map(to_argument, args))

    def call(self, name, *args):
        if code := self.status(name, *args):
            raise CudaError(name, code)

    def __getattr__(self, name):
        if not name.startswith("cu"):
            raise AttributeError(name)
        return lambda *args: self.call(name, *args)

    def new(self, name, *args):
        """Returns the output of a call whose first parameter is that output."""
        result = ctypes.c_uint64()
        self.call(name, ctypes.byref(result), *args)
        return result.value

    def start(self, device=0):
        """Sets the primary context, and loads the test kernels as a module and as a library."""
        self.cuInit(0)
        self.context = self.new("cuDevicePrimaryCtxRetain", self.new("cuDeviceGet", device))
        self.cuCtxSetCurrent(self.context)
        self.module = self.new("cuModuleLoadData", IMAGE)
        self.kernel_library = self.new("cuLibraryLoadData", IMAGE, None, None, 0, None, None, 0)
        return self

    def function(self, name, from_library=False):
        if (key := (name, from_library)) not in self._functions:
            self._functions[key] = (
                self.new("cuLibraryGetKernel", self.kernel_library, name.encode())
                if from_library
                else self.new("cuModuleGetFunction", self.module, name.encode())
            )
        return self._functions[key]

    def launch(self, name, *values, stream=0, style="params", shared=0):
        """`style` is "params", "extra" (a packed buffer), "kernel" (a CUkernel) or "ex"."""
        function = self.function(name, from_library=style == "kernel")
        packed = (ctypes.c_uint64 * len(values))(*values)
        start, size = ctypes.addressof(packed), ctypes.c_size_t(ctypes.sizeof(packed))
        params = (ctypes.c_void_p * len(values))(*range(start, start + size.value, 8))
        extra = (ctypes.c_void_p * 5)(1, start, 2, ctypes.addressof(size), 0)
        arguments = (None, extra) if style == "extra" else (params, None)
        if style == "ex":
            config = LaunchConfig((1,) * 6, shared, stream)
            self.cuLaunchKernelEx(ctypes.byref(config), function, *arguments)
        else:
            self.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, shared, stream, *arguments)

    def copy_batch(self, stream, copies, access_orders=((0, STREAM_ORDER),)):
        """Each copy is a destination, a source and a size. Each access order is paired with the
        index of the first copy that it applies to.
        """
        arrays = [pack(f"{len(copies)}Q", *column) for column in zip(*copies, strict=True)]
        attributes = b"".join(pack("i20x", order) for _, order in access_orders)
        indices = b"".join(pack("Q", index) for index, _ in access_orders)
        self.cuMemcpyBatchAsync(
            *arrays, len(copies), attributes, indices, len(access_orders), stream
        )

    def read(self, address, size):
        """Download on the null stream."""
        data = ctypes.create_string_buffer(size)
        self.cuMemcpyDtoH(data, address, size)
        return data.raw


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def generate_random_bytes(seed, size):
    return hashlib.shake_128(b"%d" % seed).digest(size)


class Script:
    """The steps. Sizes are in 32-bit words, and a location is `[buffer, offset]`.

    The streams "legacy" and "per-thread" always exist. For a copy or a memset, the stream `None`
    means the call without `Async`.
    """

    def __init__(self, cuda):
        self.cuda = cuda
        self.streams = {"legacy": 0, "per-thread": PER_THREAD_STREAM}
        self.buffers, self.pinned, self.events, self.graphs = {}, {}, {}, {}
        self.fault_flags = []
        self.thread = None
        self.thread_output = []

    def run(self, steps):
        for name, *arguments in steps:
            getattr(self, name)(*arguments)

    def _print_line(self, line):
        if threading.current_thread() is self.thread:
            self.thread_output.append(line)
        else:
            print(line)

    def _get_address(self, location):
        name, offset = location
        return (self.buffers.get(name) or self.pinned[name])[0] + offset * WORD_BYTES

    def _call_on_stream(self, stream, call, *args):
        if stream is None:
            self.cuda.call(call, *args)
        else:
            self.cuda.call(call + "Async", *args, self.streams[stream])

    def _poll_until_ready(self, call, handle):
        while (code := self.cuda.status(call, handle)) == NOT_READY:
            time.sleep(0.0001)
        if code:
            raise CudaError(call, code)

    def alloc(self, name, words):
        self.buffers[name] = self.cuda.new("cuMemAlloc", words * WORD_BYTES), words * WORD_BYTES

    def free(self, name):
        self.cuda.cuMemFree(self.buffers.pop(name)[0])

    def alloc_pinned(self, name, words):
        self.pinned[name] = (
            self.cuda.new("cuMemHostAlloc", words * WORD_BYTES, 0),
            words * WORD_BYTES,
        )

    def free_pinned(self, name):
        self.cuda.cuMemFreeHost(self.pinned.pop(name)[0])

    def write_pinned(self, name, seed):
        address, size = self.pinned[name]
        ctypes.memmove(address, generate_random_bytes(seed, size), size)

    def read_pinned(self, name):
        self._print_line(f"{name} {digest(ctypes.string_at(*self.pinned[name]))}")

    def upload(self, stream, destination, words, seed):
        """From pageable memory, which is overwritten as soon as the call returns."""
        source = ctypes.create_string_buffer(generate_random_bytes(seed, words * WORD_BYTES))
        self._call_on_stream(
            stream, "cuMemcpyHtoD", self._get_address(destination), source, words * WORD_BYTES
        )
        ctypes.memset(source, 0xEE, words * WORD_BYTES)

    def download(self, stream, source, words):
        data = ctypes.create_string_buffer(words * WORD_BYTES)
        self._call_on_stream(
            stream, "cuMemcpyDtoH", data, self._get_address(source), words * WORD_BYTES
        )
        self._print_line(f"{source[0]} {digest(data)}")

    def copy(self, stream, destination, source, words, unified=False):
        """Between buffers, one of which may be pinned."""
        sides = ("H" if name in self.pinned else "D" for name, _ in (source, destination))
        call = "cuMemcpy" if unified else "cuMemcpy" + "to".join(sides)
        self._call_on_stream(
            stream,
            call,
            self._get_address(destination),
            self._get_address(source),
            words * WORD_BYTES,
        )

    def copy_batch(self, stream, copies):
        """Each copy is a destination, a source and a length."""
        self.cuda.copy_batch(
            self.streams[stream],
            [
                (self._get_address(to), self._get_address(source), words * WORD_BYTES)
                for to, source, words in copies
            ],
        )

    def write_word(self, stream, location, value):
        self.cuda.cuStreamWriteValue32(self.streams[stream], self._get_address(location), value, 0)

    def wait_word(self, stream, location, value):
        self.cuda.cuStreamWaitValue32(self.streams[stream], self._get_address(location), value, 0)

    def memset(self, stream, destination, words, bits, value):
        count = words * 32 // bits
        self._call_on_stream(
            stream, f"cuMemsetD{bits}", self._get_address(destination), value % (1 << bits), count
        )

    def launch(self, stream, kernel, arguments, style="params"):
        values = [
            self._get_address(value) if isinstance(value, list) else value for value in arguments
        ]
        self.cuda.launch(kernel, *values, stream=self.streams[stream], style=style)

    def fault(self, stream_index, buffer_index):
        """Overwrite a buffer and fault, once. The indices wrap around."""
        streams, buffers = list(self.streams), list(self.buffers.values()) or [(0, 0)]
        self.fault_flags.append(flag := ctypes.c_uint32())
        arguments = [ctypes.addressof(flag), *buffers[buffer_index % len(buffers)]]
        self.launch(streams[stream_index % len(streams)], "fault_once", arguments)

    def create_stream(self, name, blocking):
        self.streams[name] = self.cuda.new("cuStreamCreate", 0 if blocking else 1)

    def destroy_stream(self, name):
        self.cuda.cuStreamDestroy(self.streams.pop(name))

    def _get_event(self, name):
        if name not in self.events:
            self.events[name] = self.cuda.new("cuEventCreate", 0)
        return self.events[name]

    def record(self, stream, event):
        self.cuda.cuEventRecord(self._get_event(event), self.streams[stream])

    def record_external(self, stream, event):
        self.cuda.cuEventRecordWithFlags(self._get_event(event), self.streams[stream], 1)

    def wait(self, stream, event, is_external=False):
        self.cuda.cuStreamWaitEvent(self.streams[stream], self._get_event(event), int(is_external))

    def destroy_event(self, event):
        self.cuda.cuEventDestroy(self.events.pop(event))

    def sync_event(self, event):
        self.cuda.cuEventSynchronize(self.events[event])

    def poll_event(self, event):
        self._poll_until_ready("cuEventQuery", self.events[event])

    def sync_stream(self, stream):
        self.cuda.cuStreamSynchronize(self.streams[stream])

    def poll_stream(self, stream):
        self._poll_until_ready("cuStreamQuery", self.streams[stream])

    def sync(self):
        self.cuda.cuCtxSynchronize()

    def sleep(self, milliseconds):
        time.sleep(milliseconds / 1000)

    def capture(self, name, stream, steps):
        graph = ctypes.c_void_p()
        self.cuda.cuStreamBeginCapture(self.streams[stream], THREAD_LOCAL_CAPTURE)
        self.run(steps)
        self.cuda.cuStreamEndCapture(self.streams[stream], ctypes.byref(graph))
        self.graphs[name] = self.cuda.new("cuGraphInstantiateWithFlags", graph, 0)
        self.cuda.cuGraphDestroy(graph)

    def launch_graph(self, stream, name):
        self.cuda.cuGraphLaunch(self.graphs[name], self.streams[stream])

    def destroy_graph(self, name):
        self.cuda.cuGraphExecDestroy(self.graphs.pop(name))

    def spawn(self, steps):
        """Run steps on a second thread. What it observes is printed by `join`."""

        def run_thread():
            try:
                self.cuda.cuCtxSetCurrent(self.cuda.context)
                self.run(steps)
            except CudaError as error:
                self._print_line(f"error: {error}")

        self.thread = threading.Thread(target=run_thread)
        self.thread.start()

    def join(self):
        self.thread.join()
        while self.thread_output:
            print(self.thread_output.pop(0))

    def finish(self):
        self.sync()
        contents = [self.cuda.read(*buffer) for buffer in self.buffers.values()]
        contents += [ctypes.string_at(*buffer) for buffer in self.pinned.values()]
        print("final", digest(b"".join(contents)))


def main():
    with open(sys.argv[1] if sys.argv[1:] else 0) as file:  # noqa: PTH123 (may be a descriptor)
        steps = json.load(file)
    try:
        Script(Cuda().start()).run([*steps, ["finish"]])
    except CudaError as error:
        print(f"error: {error}")
        sys.exit(1)


if __name__ == "__main__":
    main()
