"""Jobs on a fake node with several GPUs, and their comparison with an unprotected job."""

import random

from tests.fakes import multi_gpu
from tests.support.jobs import Job

BUFFER_BYTES = 2 << 20  # of each buffer of the fake NCCL
WAIT_FOR_STANDBY = "cuda.cuMemGetInfo(*[ctypes.byref(ctypes.c_size_t())] * 2)"
GET_VMM_BYTES = f"{WAIT_FOR_STANDBY}; cuda.library.fake_get_vmm_bytes()"


class Node:
    """Has two GPUs by default. All ranks start on the first, unless `own_gpus` is set."""

    def __init__(self, directory):
        self._directory, self._jobs, self._baselines = directory, [], {}
        self._generator = random.Random(23)

    def start_job(self, rank_count=2, nodes=None, **environment):
        directory = self._directory / f"job-{len(self._jobs)}"
        nodes = [rank_count] if nodes is None else nodes
        job = Job(directory, rank_count, nodes, **multi_gpu.get_environment(2) | environment)
        self._jobs.append(job)
        return job

    def start_protected_job(self, rank_count=2, **environment):
        job = self.start_job(rank_count, **environment).join()
        job.checkpoint()
        return job

    def assert_same_result(self, job, source):
        """Runs `source` in `job`, and in an unprotected job that has run its earlier sources."""
        if job not in self._baselines:
            self._baselines[job] = self.start_job(len(job.ranks), nodes=[]).join()
        assert job.execute_on_all_ranks(source) == self._baselines[job].execute_on_all_ranks(source)

    def inject_random_fault(self, job, expected_recovery_count):
        rank, step_count = self._generator.choice(job.ranks), self._generator.randrange(20)
        self.assert_same_result(
            job, f"steps({step_count}); rank == {rank} and fault(x, 4 * WORDS); steps(9); state()"
        )
        job.assert_recovered(expected_recovery_count)

    def close(self):
        for job in self._jobs:
            job.finish()
