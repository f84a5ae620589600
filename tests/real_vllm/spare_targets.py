"""An engine that starts a worker as vLLM's MultiprocExecutor does, without its slow imports."""

import multiprocessing
import os
import sys
from types import SimpleNamespace

import psutil

EXECUTOR_MODULE = "vllm.v1.executor.multiproc_executor"


class Executor:
    """Unpickling vLLM's executor class imports its module. This puts a fake one there."""

    def __reduce__(self):
        return install_executor_module, ()


def install_executor_module():
    module = SimpleNamespace(get_mp_context=lambda: multiprocessing.get_context("spawn"))
    return sys.modules.setdefault(EXECUTOR_MODULE, module)


def run_worker(lock, connection):
    with lock:
        initial_environment = psutil.Process().environ()
        connection.send((multiprocessing.current_process().name, initial_environment["THREADS"]))


def run_engine(executor, thread_count, connection):
    """Sends the worker's name, its THREADS when it was spawned, and whether it was a spare."""
    spare_pids = [each.pid for each in multiprocessing.active_children()]
    os.environ["THREADS"] = thread_count
    context = executor.get_mp_context()
    reader, writer = context.Pipe(duplex=False)
    arguments = {"lock": context.Lock(), "connection": writer}
    worker = context.Process(target=run_worker, kwargs=arguments, name="Worker-0", daemon=True)
    worker.start()
    writer.close()
    connection.send((*reader.recv(), worker.pid in spare_pids))
