"""A torchrun job of nccl_rank.py. Its ranks share one GPU, and communicate over sockets."""

import time
from typing import Any

from tools.harness import Harness, create_python_command, read_json_lines
from tools.machine import find_free_port


class Job:
    """It starts at once, since importing PyTorch is slow, but does not use the GPU until `run`."""

    def __init__(
        self, harness: Harness, scenario: str, rank_count: int, is_protected: bool
    ) -> None:
        name = f"{scenario}-{rank_count}-{'protected' if is_protected else 'plain'}"
        self._directory, self._scenario = harness.directory / name, scenario
        self._directory.mkdir(exist_ok=True)
        (self._directory / "start").unlink(missing_ok=True)
        self._stage_paths = [self._directory / f"{rank}.jsonl" for rank in range(rank_count)]
        command = create_python_command(
            "torch.distributed.run",
            *(f"--nproc-per-node={rank_count}", "--master-addr=127.0.0.1"),
            *(f"--master-port={find_free_port()}", "-m", f"{__package__}.nccl_rank"),
            *(str(self._directory), scenario, *["faults"] * is_protected),
        )
        self.start_time = time.time()
        self.process = harness.start(name, command, [] if is_protected else None, log_stdout=True)

    def run(self) -> None:
        def has_ended() -> bool:
            failures = self.process.read_events("unprotected", "refused")
            if failures and self._scenario != "death":  # its ranks would take long to exit
                raise self.process.create_error(str(failures))
            if self._scenario == "death" and self.read_values("error_time"):
                return True
            return self.process.child.poll() is not None

        (self._directory / "start").touch()
        self.process.wait_until(has_ended, "the job's end")
        if self._scenario != "death":
            self.process.finish()
        self.process.kill()

    def read_values(self, key: str, rank_count: int | None = None) -> list[Any]:
        """The field `key` of each stage that has it, in the first `rank_count` ranks or all."""
        paths = [path for path in self._stage_paths[:rank_count] if path.exists()]
        stages = (stage for path in paths for stage in read_json_lines(path))
        return [stage[key] for stage in stages if stage.get(key) is not None]

    def compute_growth(self) -> dict[str, float]:
        """Of each resource in the first rank, per recovery. The GPU's memory is all ranks'."""
        first, last = self.read_values("usage", rank_count=1)
        count = last.pop("stage") - first["stage"]
        return {name: (last[name] - first[name]) / count for name in last}


def run_pair(harness: Harness, scenario: str, rank_count: int) -> tuple[Job, Job]:
    """Runs `scenario` plain and with faults, and requires equal results."""
    baseline, protected = (Job(harness, scenario, rank_count, each) for each in (False, True))
    baseline.run()
    protected.run()
    assert baseline.read_values("digest") == protected.read_values("digest") != [], "other logits"
    recovery_count = len(protected.process.read_events("recovered"))
    fault_count = 1 if scenario == "deep_queue" else 10
    assert recovery_count >= fault_count * rank_count, f"only {recovery_count} recoveries"
    return baseline, protected


def measure_peer_death(harness: Harness) -> float:
    """Seconds from a rank's SIGKILL until its peer gets an error."""
    job = Job(harness, "death", 2, True)
    job.run()
    assert job.read_values("error_time"), "the surviving rank got no error"
    return float(job.read_values("error_time")[0] - job.read_values("death_time")[0])
