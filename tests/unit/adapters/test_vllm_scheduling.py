import pytest
from concordia_vllm.versions import SUPPORTED_VERSIONS, is_supported_version

from tests.real_vllm import run_checks


@pytest.mark.timeout(900)
@pytest.mark.parametrize("release", SUPPORTED_VERSIONS)
def test_step_retry_with_real_scheduler(release):
    run_checks(release, "check_scheduling.py", "check_isolation.py", "check_parity_index.py")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("release", SUPPORTED_VERSIONS)
def test_engine_restart_with_real_engine_processes(release):
    run_checks(release, "check_resume.py", "check_restart.py")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("release", SUPPORTED_VERSIONS)
def test_step_retry_with_real_model_runner(release):
    run_checks(release, "check_runner.py")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("release", SUPPORTED_VERSIONS)
def test_step_retry_with_real_worker_processes(release):
    run_checks(release, "check_tensor_parallel.py")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("release", SUPPORTED_VERSIONS)
def test_kv_parity_with_real_worker_processes(release):
    run_checks(release, "check_parity.py")


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("0.26.0", True),
        ("0.36.1+cu130", True),
        ("0.30.0", False),
        ("0.260.0", False),
        ("dev", False),
    ],
)
def test_version_is_supported_by_minor_release(version, expected):
    assert is_supported_version(version) is expected
