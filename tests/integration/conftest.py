import pytest

from tests.support.jobs import Job


@pytest.fixture
def start_job(tmp_path):
    started = []

    def start(ranks=2, nodes=None, **options):
        nodes = [ranks] if nodes is None else nodes
        started.append(Job(tmp_path / str(len(started)), ranks, nodes, **options))
        return started[-1]

    yield start
    for each in started:
        each.finish()


@pytest.fixture
def start_job_pair(start_job):
    """A job, and a function that runs the same source there and in an unprotected job."""

    def start(ranks=2, blocking=True, has_checkpoint=True, **options):
        baseline, protected = (
            start_job(ranks, nodes=[]).join(blocking),
            start_job(ranks, **options).join(blocking),
        )
        if has_checkpoint:
            protected.checkpoint()

        def assert_same_result(source):
            assert protected.execute_on_all_ranks(source) == baseline.execute_on_all_ranks(source)

        return protected, assert_same_result

    return start
