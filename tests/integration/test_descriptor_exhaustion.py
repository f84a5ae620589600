"""An accept loop survives EMFILE, and leaves no client waiting while it lasts."""

import subprocess
import sys

from tests.conftest import ROOT


def run_scenario(name):
    command = [sys.executable, "-m", "tests.programs.descriptor_exhaustion", name]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 90}
    result = subprocess.run(command, cwd=ROOT, **options)
    assert result.returncode == 0, result.stderr
    return result


def test_the_supervisor_accepts_a_process_after_a_transient_emfile():
    assert run_scenario("accept_after_transient_emfile").stdout == "True\n"


def test_a_persistent_emfile_rejects_the_waiting_process_and_reports_it():
    result = run_scenario("accept_during_persistent_emfile")
    assert result.stdout == "b''\n"
    assert "unprotected: the supervisor cannot accept it: Too many open files" in result.stderr


def test_the_control_socket_answers_after_a_transient_emfile():
    assert run_scenario("query_after_transient_emfile").stdout == "[[]]\n"


def test_an_ipc_handle_opens_after_its_owner_had_a_transient_emfile(start_program):
    owner, importer = start_program(), start_program()
    handle = owner("""
        cuda.start(); address = buffer(1 << 20, 5); cuda.cuCtxSynchronize()
        handle = ctypes.create_string_buffer(64); cuda.cuIpcGetMemHandle(handle, address)
        handle.raw.hex()
    """)
    owner.execute("""
        import resource, socket
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            client.connect(b"\\0" + handle.value)  # a blocked accept has its descriptor already
        time.sleep(0.5)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    """)
    assert importer(f"""
        from tests.programs.script import IpcHandle
        cuda.start(); handle = IpcHandle.from_buffer_copy(bytes.fromhex({handle!r}))
        contents(cuda.new("cuIpcOpenMemHandle", handle, 1), 1000)
    """) == owner("contents(address, 1000)")
