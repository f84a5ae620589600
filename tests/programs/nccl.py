"""NCCL through ctypes, as vLLM calls it. Buffers hold 32-bit words."""

import ctypes
import time

from tests.programs.script import CudaError, to_argument

UINT32, SUM, IN_PROGRESS = 3, 0, 7


class Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Nccl:
    """`nccl.ncclSend(...)` raises `CudaError` if it fails. With `linked`, symbols resolve as in a
    program that is linked to NCCL.
    """

    def __init__(self, linked=False):
        self.library = ctypes.CDLL("libnccl.so.2", ctypes.RTLD_GLOBAL if linked else 0)
        self._scope = ctypes.CDLL(None) if linked else self.library

    def __getattr__(self, name):
        def call(*arguments):
            code = getattr(self._scope, name)(*map(to_argument, arguments))
            if code not in (0, IN_PROGRESS):
                raise CudaError(name, code)

        return call

    def query_int(self, name, comm):
        getattr(self, name)(comm, ctypes.byref(value := ctypes.c_int()))
        return value.value

    def create_id(self):
        self.ncclGetUniqueId(ctypes.byref(result := Id()))
        return bytes(result).hex()

    def join(self, id_text, size, rank, blocking=True):
        comm, nccl_id = ctypes.c_uint64(), Id.from_buffer_copy(bytes.fromhex(id_text))
        if blocking:
            self.ncclCommInitRank(ctypes.byref(comm), size, nccl_id, rank)
            return comm.value
        config = (ctypes.c_int * 18)(72)
        self.ncclCommInitRankConfig(ctypes.byref(comm), size, nccl_id, rank, config)
        while self.query_int("ncclCommGetAsyncError", comm.value) == IN_PROGRESS:
            time.sleep(0.001)
        return comm.value

    def split(self, comm, color):
        self.ncclCommSplit(comm, color, 0, ctypes.byref(result := ctypes.c_uint64()), None)
        return result.value

    def all_reduce(self, comm, address, words, stream=0):
        self.ncclAllReduce(address, address, words, UINT32, SUM, comm, stream)

    def send(self, comm, address, words, peer, stream=0):
        self.ncclSend(address, words, UINT32, peer, comm, stream)

    def receive(self, comm, address, words, peer, stream=0):
        self.ncclRecv(address, words, UINT32, peer, comm, stream)
