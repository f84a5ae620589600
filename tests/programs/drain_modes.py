"""Overflows an engine's staging buffer in each drain mode, and prints the results."""

import json
from unittest.mock import patch

from concordia.engine import engine
from concordia.syscalls import create_memfd
from interpose.protocol import Descriptor, DrainMode, SharedPage
from jit_handlers.device import Device, Mapping, check, cu

SIZE = 16 << 20

device, shared_page = Device(), SharedPage(Descriptor(create_memfd("shared_page")))
fd = device.create_exported_memory(SIZE)
address = Mapping(device, fd, SIZE).address
with patch.object(engine, "STAGING_PAGES", 1024):
    checkpoint_engine = engine.Engine(create_memfd("log"), 1 << 30, shared_page)
checkpoint_engine.attach(0, SIZE, fd)

results = {}
for barrier_id, drain_mode in enumerate(DrainMode, 1):
    check(cu.cuMemsetD8(address, barrier_id, SIZE))
    shared_page.drain_mode, shared_page.get_slot(barrier_id).arrived = drain_mode, barrier_id
    with patch("time.sleep") as sleep:
        result = checkpoint_engine.prepare(barrier_id, hold=False)
    results[drain_mode.name] = {"mib": result.dirty_bytes >> 20, "is_throttled": sleep.called}
    assert not result.is_complete
check(cu.cuMemsetD8(address, 9, SIZE))
shared_page.drain_mode, shared_page.get_slot(9).arrived = DrainMode.CANCEL, 9
assert not checkpoint_engine.prepare(9, hold=True).is_complete
checkpoint_engine.commit(9)
assert not checkpoint_engine.checkpoint
for drain_mode in DrainMode.URGENT, DrainMode.THROTTLED:  # another request interrupts a precopy
    check(cu.cuMemsetD8(address, 10, SIZE))
    shared_page.drain_mode = drain_mode
    assert checkpoint_engine.precopy_pages().is_complete == (drain_mode == DrainMode.THROTTLED)
shared_page.get_slot(10).arrived = 10
assert not checkpoint_engine.prepare(10, hold=False).dirty_bytes
print(json.dumps(results))
