"""One of two ranks with a JobSession. Arguments: a directory, the rank, and source to run."""

import json
import sys

import torch
import torch.distributed as dist

import concordia

root, rank, source = sys.argv[1], int(sys.argv[2]), sys.argv[3]


def save(directory, step_count):
    with concordia.JobSession(f"{root}/{directory}") as session:
        session.register("values", values := torch.zeros(8))
        session.restore()
        for step in range(1, step_count + 1):
            values.fill_(10 * step + rank)
            session.checkpoint({"step": step}).wait()
    dist.barrier()


def restore(directory):
    try:
        with concordia.JobSession(f"{root}/{directory}") as session:
            session.register("values", values := torch.zeros(8))
            print(json.dumps([session.restore(), values[0].item()]))
    except concordia.SessionError as error:
        print(json.dumps(str(error)))
    dist.barrier()


dist.init_process_group("gloo", f"file://{root}/rendezvous", rank=rank, world_size=2)
exec(source)
dist.destroy_process_group()
