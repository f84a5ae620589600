"""Routes messages between NCCL ranks and their coordinator, on one node or several."""
