"""Generation and LoRA training end as an uninterrupted run does, after SIGKILL."""

import pytest

from tests.support import resumption

pytestmark = pytest.mark.isolated


@pytest.mark.parametrize(
    "case", ["greedy", "sampled", pytest.param("lora", marks=pytest.mark.requires("peft"))]
)
def test_a_run_resumes_after_sigkill(tmp_path, case):
    resumption.check_resumption("cuda", tmp_path, [case])
