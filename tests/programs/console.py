"""Runs each JSON string on stdin as Python, and prints the value of its last expression."""

import ast
import contextlib
import ctypes
import io
import json
import sys
import textwrap
import threading
import time

from tests.programs.script import Cuda, CudaError, Script, digest

cuda = Cuda()
flags = []


def fault(address=0, size=0, stream=0):
    """Overwrites device memory and faults, but not when it is replayed."""
    flags.append(ctypes.c_uint32())
    cuda.launch("fault_once", ctypes.addressof(flags[-1]), address, size, stream=stream)


def buffer(words, value=1):
    address = cuda.new("cuMemAlloc", 4 * words)
    cuda.launch("fill", address, words, value)
    return address


def contents(address, words):
    return digest(cuda.read(address, 4 * words))


def script(steps):
    """Returns the output of `steps`, and destroys the objects that they create."""
    state = Script(cuda)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        state.run([*steps, ["finish"]])
    flags.extend(state.fault_flags)
    created = [name for name in state.streams if name not in ("legacy", "per-thread")]
    remaining_objects = {
        "destroy_graph": state.graphs,
        "free": state.buffers,
        "free_pinned": state.pinned,
        "destroy_event": state.events,
        "destroy_stream": created,
    }
    state.run([[step, name] for step, names in remaining_objects.items() for name in list(names)])
    return output.getvalue()


def main():
    sys.modules[__spec__.name] = sys.modules[__name__]  # so that importers share `cuda`
    scope = globals() | {"threading": threading, "time": time}
    for line in sys.stdin:
        *statements, last = ast.parse(textwrap.dedent(json.loads(line))).body
        if not isinstance(last, ast.Expr):
            statements, last = [*statements, last], ast.parse("None").body[0]
        try:
            exec(compile(ast.Module(statements, []), "test", "exec"), scope)
            result = eval(compile(ast.Expression(last.value), "test", "eval"), scope)
        except CudaError as error:
            result = {"error": error.code}
        print(json.dumps(result, default=repr), flush=True)


if __name__ == "__main__":
    main()
