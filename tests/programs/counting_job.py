"""Under torchrun: counts to 6 with named state. On the first attempt, rank 1 dies once rank 0 has
committed a checkpoint that it has not.
"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import concordia

dist.init_process_group("gloo")
rank, total, marker = dist.get_rank(), torch.zeros(5000), Path(sys.argv[1])
with concordia.JobSession() as session:
    session.register("total", total)
    first = (session.restore() or {"step": 0})["step"]
    for step in range(first, 6):
        dist.all_reduce(part := torch.full((5000,), step + rank))
        total += part
        if step == 3 and not marker.exists():
            if rank:
                session._confirm_last_checkpoint()
            else:
                session.checkpoint({"step": step + 1}).wait()
            dist.barrier()
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        session.checkpoint({"step": step + 1})
os.write(1, f"from {first} to {total.unique().tolist()}\n".encode())
