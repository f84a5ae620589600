"""NCCL's part of the shim, and the protocol that synchronizes a job's ranks."""
