"""A vLLM worker whose ranks share one GPU. NCCL allows that if they seem to be on several hosts."""

import os

from vllm.v1.worker.gpu_worker import Worker


class SharedGpuWorker(Worker):  # type: ignore[misc]
    def init_device(self) -> None:
        os.environ.update(NCCL_HOSTID=str(self.rank), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        self.local_rank = 0
        super().init_device()
