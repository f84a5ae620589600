from functools import partial

import pytest


@pytest.fixture
def run_on_ranks(tmp_path, monkeypatch):
    from tests.support import stores  # torch is slow to import

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return partial(stores.run_on_ranks, tmp_path)
