"""Parity of long contexts' KV in host memory, from which one rank's blocks are rebuilt.

A chunk is a fixed number of a request's blocks, and a rank's shard of it has their rows with their
fingerprint records. The parity is the shards' bytewise sum modulo 256. Like XOR, that tolerates one
lost shard, and NCCL can compute it: encoding and decoding are each one `ncclReduce`.

Nothing trusts the parity. A rebuilt row is kept only if it matches its rebuilt record, so parity
that is stale or damaged costs a recomputation.

`index` runs in the engine core and chooses the chunks. `store` runs in each rank and moves bytes.
"""
