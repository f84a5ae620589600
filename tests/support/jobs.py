"""Several consoles as the ranks of a job, on the fake driver and the fake NCCL."""

import json
import os
import subprocess
import sys

from concordia import control
from tests.conftest import ROOT, RUN, wait_until
from tests.fakes import fake_driver

# Makes `cuda.start()` select the GPU whose ordinal is the rank.
SELECT_OWN_GPU = """
query = cuda.new
cuda.new = lambda name, *arguments: query(name, *([rank] if name == "cuDeviceGet" else arguments))
"""

RANK_SETUP = """
from tests.programs.nccl import Nccl, UINT32
import os
cuda.start()
nccl, WORDS = Nccl({linked}), 64
x, y = buffer(WORDS, 1 + 1000 * rank), buffer(4 * WORDS, 7 * rank)

def steps(count, on_comm=None, stream=0):
    for step in range(count):
        cuda.launch("mix", x, y, WORDS, rank + step, stream=stream)
        nccl.all_reduce(on_comm or comm, x, WORDS, stream)

def state():
    return contents(x, WORDS) + contents(y, 4 * WORDS)

os.getpid()
"""


class Job:
    """`nodes` has the number of ranks under each supervisor; with none, they run unprotected."""

    def __init__(self, directory, ranks, nodes, linked=False, own_gpus=False, **environment):
        directory.mkdir()
        self.ranks = range(ranks)
        self._events, self._stderr = directory / "events", directory / "stderr"
        self._events.touch()
        settings = {
            "LD_LIBRARY_PATH": f"{fake_driver.build()}:{fake_driver.build_nccl()}",
            "FAKE_NCCL": str(directory),
            "CONCORDIA_INTERVAL": "20ms",
            "CONCORDIA_MAX_RECOVERIES": "1000",
        }
        launcher = [sys.executable, "-S", "-m", "tests.programs.launcher"]
        self._inputs, self.outputs, self.children = [], [], []
        for count in nodes or [ranks]:
            pipes = [(os.pipe(), os.pipe()) for _ in range(count)]
            child_fds = [fd for (source, _), (_, sink) in pipes for fd in (source, sink)]
            prefix = [*RUN, "--events", self._events, "--"] if nodes else []
            with self._stderr.open("a") as stderr:
                self.children.append(
                    subprocess.Popen(
                        [*prefix, *launcher, *map(str, child_fds)],
                        stderr=stderr,
                        env=os.environ | settings | environment,
                        pass_fds=child_fds,
                        cwd=ROOT,
                    )
                )
            for fd in child_fds:
                os.close(fd)
            self._inputs += [os.fdopen(parent_fd, "w") for (_, parent_fd), _ in pipes]
            self.outputs += [os.fdopen(parent_fd) for _, (parent_fd, _) in pipes]
        for rank in self.ranks:
            self.run_on_rank(rank, f"rank, size = {rank}, {ranks}")
        if own_gpus:
            self.execute_on_all_ranks(SELECT_OWN_GPU)
        self.pids = self.execute_on_all_ranks(RANK_SETUP.format(linked=linked))
        if not nodes:
            self.execute_on_all_ranks("fault = lambda *_, **__: None")

    def join(self, blocking=True):
        nccl_id = self.run_on_rank(0, "nccl.create_id()")
        self.execute_on_all_ranks(f"comm = nccl.join({nccl_id!r}, size, rank, {blocking})")
        return self

    def send(self, rank, source):
        print(json.dumps(source), file=self._inputs[rank], flush=True)

    def result(self, rank):
        line = self.outputs[rank].readline()
        assert line, self.stderr
        return json.loads(line)

    def run_on_rank(self, rank, source):
        self.send(rank, source)
        return self.result(rank)

    def run_on_all_ranks(self, source):
        """Each rank's result, or error."""
        for rank in self.ranks:
            self.send(rank, source)
        return [self.result(rank) for rank in self.ranks]

    def execute_on_all_ranks(self, source):
        results = self.run_on_all_ranks(source)
        assert not any(isinstance(each, dict) for each in results), (results, self.stderr)
        return results

    @property
    def stderr(self):
        return self._stderr.read_text()

    def events(self, *names, rank=None):
        events = map(json.loads, self._events.read_text().split("\n")[:-1])
        pids = self.pids if rank is None else [self.pids[rank]]
        return [event for event in events if event["event"] in names and event["pid"] in pids]

    def find_status(self, rank):
        """The client of its supervisor, and its status."""
        clients = (each for child in self.children for each in control.discover(child.pid))
        pairs = ((client, status) for client in clients for status in client.get_status())
        return next(pair for pair in pairs if pair[1].pid == self.pids[rank])

    def operate(self, rank, operation):
        self.find_status(rank)[0].operate(self.pids[rank], operation)

    def checkpoint(self):
        for rank in self.ranks:
            self.operate(rank, "checkpoint")
        self.wait_until_protected()

    def wait_until_protected(self):
        wait_until(
            lambda: all(self.find_status(rank)[1].state == "protected" for rank in self.ranks)
        )

    def assert_recovered(self, count):
        wait_until(lambda: len(self.events("recovered")) >= count * len(self.ranks))
        assert not self.events("refused", "unprotected")
        assert len(self.events("recovered")) == count * len(self.ranks)

    def finish(self):
        for stream in self._inputs + self.outputs:
            stream.close()
        return [child.wait() for child in self.children]
