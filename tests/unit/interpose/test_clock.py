"""The shim's clock."""

import ctypes
import subprocess
import time

from interpose.build import SOURCES


def test_a_sleep_may_last_a_second(tmp_path):
    library, source = tmp_path / "clock.so", SOURCES[0] / "base/clock.c"
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{SOURCES[0]}", source, "-o", library], check=True)
    sleep_ns, start_time = ctypes.CDLL(library).sleep_ns, time.monotonic()
    sleep_ns(ctypes.c_uint64(10**9))
    assert time.monotonic() - start_time >= 1
