"""The shim and the supervisor each keep the protection state. One table specifies both."""

import ctypes
import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest

from concordia.supervisor.shim import Shim
from interpose.build import SOURCES, get_cuda_headers
from interpose.generate import generate
from interpose.header import read_header
from interpose.protocol import State

STATES_WITHOUT_REASON = State.PROTECTED, State.SUSPENDED
# For each state, the requested states that replace it and its reason.
TRANSITIONS = {
    "PROTECTED": {"GAP", "SUSPENDED", "UNPROTECTED", "FINISHED"},
    "GAP": {"PROTECTED", "GAP", "SUSPENDED", "UNPROTECTED", "FINISHED"},
    "SUSPENDED": {"PROTECTED", "GAP", "UNPROTECTED", "FINISHED"},
    "UNPROTECTED": set(),
    "FINISHED": {"UNPROTECTED"},
}


@pytest.fixture(scope="module")
def apply_in_shim(tmp_path_factory):
    directory = tmp_path_factory.mktemp("state")
    generate(read_header(["cc"], get_cuda_headers()), directory)
    sources = [
        SOURCES[0] / f"{name}.c" for name in ("core/state", "ipc/process_state", "ipc/message")
    ]
    sources.append(Path(__file__).with_name("state_stubs.c"))
    includes = [f"-I{path}" for path in (SOURCES[0], directory, get_cuda_headers())]
    command = ["cc", "-shared", "-fPIC", "-D_GNU_SOURCE", "-Wl,-Bsymbolic", *includes, *sources]
    subprocess.run([*command, "-o", directory / "state.so"], check=True)
    library = ctypes.CDLL(str(directory / "state.so"))
    state = ctypes.c_int.in_dll(library, "state")
    reason = (ctypes.c_char * 256).in_dll(library, "state_reason")

    def apply(initial, requested):
        state.value, reason.value = initial[0], initial[1].encode()
        library.set_state(requested[0], requested[1].encode())
        return state.value, reason.value.decode()

    return apply


def apply_in_supervisor(initial, requested):
    shim = Shim(0, Mock(), Mock())
    shim.state, shim.reason = initial
    shim.set_state(*requested)
    return shim.state, shim.reason


@pytest.mark.parametrize("requested_state", State)
@pytest.mark.parametrize("initial_state", State)
def test_both_sides_follow_the_table(apply_in_shim, initial_state, requested_state):
    initial = initial_state, "" if initial_state in STATES_WITHOUT_REASON else "first"
    requested = requested_state, "" if requested_state in STATES_WITHOUT_REASON else "second"
    expected = requested if requested_state.name in TRANSITIONS[initial_state.name] else initial
    assert apply_in_shim(initial, requested) == apply_in_supervisor(initial, requested) == expected
