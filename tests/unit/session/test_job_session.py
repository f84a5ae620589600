import json
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack

import pytest

from tests.conftest import ROOT, RUN

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def run_ranks(root, source):
    """Runs `source` on two ranks. Returns, for each `restore`, both ranks' results."""
    program = [sys.executable, "-m", "tests.programs.job_session_rank", root]
    options = {"stdout": subprocess.PIPE, "cwd": ROOT, "env": os.environ | LOOPBACK}
    with ExitStack() as stack:
        processes = []
        for rank in "01":
            command = [*program, rank, textwrap.dedent(source)]
            processes.append(stack.enter_context(subprocess.Popen(command, **options)))
            stack.callback(processes[-1].kill)
        outputs = [process.communicate(timeout=120)[0].splitlines() for process in processes]
    return [list(map(json.loads, lines)) for lines in zip(*outputs, strict=True)]


def run_torchrun(directory, ranks, *options):
    command = [*RUN, "--state-dir", directory / "state", *options, "--", sys.executable, "-m"]
    command += ["torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command += ["-m", "tests.programs.counting_job", directory / "marker"]
    environment = os.environ | LOOPBACK
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)


def test_restarted_job_has_the_newest_state_that_all_ranks_committed(tmp_path):
    result = run_torchrun(tmp_path, 2, "--restart", "1")
    assert result.stdout == "from 3 to [36.0]\n" * 2, result.stderr

    assert "from a job of 2 ranks, not 1" in run_torchrun(tmp_path, 1).stderr
    for directory in tmp_path.glob("state/rank-1-*"):
        shutil.rmtree(directory)
    assert "no checkpoint is on all ranks" in run_torchrun(tmp_path, 2).stderr


@pytest.mark.parametrize("step_count", [1, 3])
def test_swapped_directories_are_refused_and_keep_their_state(tmp_path, step_count):
    source = f"""
        save(rank, {step_count})
        restore(1 - rank)
        restore(rank)
    """
    swapped, original = run_ranks(tmp_path, source)
    assert all("give each rank the directory that it had" in message for message in swapped)
    assert original == [[{"step": step_count}, 10 * step_count + rank] for rank in (0, 1)]


def test_checkpoints_of_two_jobs_are_not_mixed(tmp_path):
    source = """
        save(f"first-{rank}", 2)
        save(f"second-{rank}", 2)
        restore(["first-0", "second-1"][rank])
    """
    (messages,) = run_ranks(tmp_path, source)
    assert all("no checkpoint is on all ranks" in message for message in messages)


def test_job_restarts_after_its_first_checkpoints_failed_on_one_rank(tmp_path):
    source = """
        from contextlib import suppress
        with concordia.JobSession(f"{root}/state", budget=["64MiB", "1MiB"][rank]) as session:
            session.register("values", torch.ones(1 << 20))
            session.restore()
            for step in range(5):
                with suppress(concordia.LogFull, concordia.SessionError):
                    session.checkpoint({"step": step}).wait()
        dist.barrier()
        restore("state")
    """
    assert run_ranks(tmp_path, source) == [[[None, 0]] * 2]


def test_directory_lost_after_the_first_checkpoint_is_refused_at_every_restart(tmp_path):
    source = """
        import shutil
        save(f"node-{rank}", 1)
        if rank == 1:
            shutil.rmtree(f"{root}/node-1")
        restore(f"node-{rank}")
        restore(f"node-{rank}")
    """
    results = [result for attempt in run_ranks(tmp_path, source) for result in attempt]
    assert len(results) == 4
    assert all("a rank's directory is lost" in result for result in results)


def test_job_state_without_checkpoint_ids_is_restored(tmp_path):
    shutil.copytree(ROOT / "tests/states/job-format-1", tmp_path / "state")
    assert run_ranks(tmp_path, 'restore("state")\n') == [[[{"step": 3}, 30], [{"step": 3}, 31]]]
