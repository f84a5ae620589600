"""Takes held checkpoints in a log that is short of space, and prints when it was compacted."""

import json
import random
from collections import Counter
from unittest.mock import patch

from concordia.engine import engine
from concordia.log import PAGE, Log
from concordia.syscalls import create_memfd
from interpose.protocol import Descriptor, DrainMode, SharedPage
from jit_handlers.device import Device, Mapping, check, cu

SIZE = 16 << 20

device, shared_page = Device(), SharedPage(Descriptor(create_memfd("shared_page")))
shared_page.drain_mode = DrainMode.URGENT
fd = device.create_exported_memory(SIZE)
address = Mapping(device, fd, SIZE).address
with patch.object(engine, "STAGING_PAGES", 1024):
    checkpoint_engine = engine.Engine(create_memfd("log"), 2 * SIZE, shared_page)
checkpoint_engine.attach(0, SIZE, fd)

counts, barrier_id, evacuate = Counter(), 0, Log._evacuate


def count_evacuation(log, segment):
    counts["released" if shared_page.get_slot(barrier_id).released == barrier_id else "held"] += 1
    evacuate(log, segment)


generator = random.Random(0)
check(cu.cuMemsetD8(address, 255, SIZE))
with patch.object(Log, "_evacuate", count_evacuation):
    for barrier_id in range(1, 20):
        if checkpoint_engine.checkpoint == barrier_id - 1:
            for page in generator.sample(range(SIZE // PAGE), 2200):
                check(cu.cuMemsetD8(address + page * PAGE, barrier_id, 1))
        shared_page.get_slot(barrier_id).arrived = barrier_id
        counts["commits"] += checkpoint_engine.prepare(barrier_id, hold=True).is_complete
        checkpoint_engine.commit(barrier_id)
print(json.dumps(counts))
