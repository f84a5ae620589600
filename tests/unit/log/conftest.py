import os

import pytest

from concordia.syscalls import create_memfd


@pytest.fixture
def fd():
    fd = create_memfd("log")
    yield fd
    os.close(fd)
