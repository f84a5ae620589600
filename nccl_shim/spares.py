"""Assigns spare GPUs to ranks. NCCL rejects two ranks on one GPU."""

from collections.abc import Mapping

from nccl_shim.comms import Commands, RankId
from nccl_shim.messages import RankKind, RankMessage


class GpuRegistry(dict[RankId, bytes]):
    """The UUID of each rank's GPU, in all jobs and on all nodes."""

    def assign_spares(self, requests: Mapping[RankId, RankMessage]) -> Commands:
        """Replies to each SPARE_REQUESTED in `requests`, which are from one recovery.

        CUDA_ERROR_CONTAINED also shows in the peers of a failed GPU, so a request without
        `has_gpu_failed` is granted only if no other rank requests that spare.
        """
        for rank, request in sorted(requests.items()):
            request_count = sum(each.gpu_uuid == request.gpu_uuid for each in requests.values())
            is_free = all(uuid != request.gpu_uuid for user, uuid in self.items() if user != rank)
            is_granted = is_free and (request.has_gpu_failed or request_count == 1)
            if is_granted:
                self[rank] = request.gpu_uuid
            yield rank, RankMessage(RankKind.SPARE_DECIDED, is_granted=is_granted)
