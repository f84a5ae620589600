"""Imported into a console: captures, and user objects."""

import ctypes
import time

from tests.programs.console import cuda

MOVE, NO_DESTRUCTOR_SYNC = 1, 1
destroyed = []
_destroy = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroyed.append)


def capture_graph(stream, *calls):
    graph = ctypes.c_void_p()
    cuda.cuStreamBeginCapture(stream, 1)
    for call in calls:
        call()
    cuda.cuStreamEndCapture(stream, ctypes.byref(graph))
    return graph.value


def instantiate_graph(graph):
    """Destroys `graph`, as PyTorch does."""
    executable = cuda.new("cuGraphInstantiateWithFlags", graph, 0)
    cuda.cuGraphDestroy(graph)
    return executable


def create_user_object(number):
    return cuda.new("cuUserObjectCreate", number, _destroy, 1, NO_DESTRUCTOR_SYNC)


def attach_to_capture(stream, number):
    """Gives a new user object to the graph that `stream` is capturing."""
    graph = ctypes.c_void_p()
    get_info = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 7)(
        cuda.address("cuStreamGetCaptureInfo")
    )
    get_info(stream, ctypes.byref(ctypes.c_int()), None, ctypes.byref(graph), None, None, None)
    cuda.cuGraphRetainUserObject(graph, create_user_object(number), 1, MOVE)


def wait_for_destructors(count):
    deadline = time.monotonic() + 60
    while len(destroyed) < count and time.monotonic() < deadline:
        time.sleep(0.005)
    return sorted(destroyed)
