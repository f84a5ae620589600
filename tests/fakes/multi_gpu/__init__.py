"""Builds the fake driver with the features of a multi-GPU node; see node.c.

`FAKE_P2P=0` turns peer access off. `FAKE_MULTICAST` is the number of multicast bindings that a
process can hold, and `FAKE_VMM_LIMIT` its bytes of VMM memory, both across all its instances.
"""

import re
from pathlib import Path

from tests.fakes import fake_driver

_SOURCE = Path(__file__).with_name("node.c")


def build() -> Path:
    """The directory to put on LD_LIBRARY_PATH."""
    overridden_names = re.findall(r"^#undef (\w+)", _SOURCE.read_text(), re.MULTILINE)
    return fake_driver._build(
        fake_driver.NAME,
        fake_driver.HERE / "cuda_driver",
        "-Wl,-Bsymbolic",
        *(f"-D{name}=base_{name}" for name in overridden_names),
        str(_SOURCE),
    )


def get_environment(device_count: int) -> dict[str, str]:
    """The variables for a node with this driver and the fake NCCL."""
    return {
        "LD_LIBRARY_PATH": f"{build()}:{fake_driver.build_nccl()}",
        "FAKE_DEVICES": str(device_count),
    }
