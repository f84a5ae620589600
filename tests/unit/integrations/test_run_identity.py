"""Whether a new process continues a saved training run, starts another, or is refused."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

from concordia.integrations.huggingface import DifferentRun, randomness, resumable_steps
from concordia.settings import ATTEMPT_VARIABLE
from tests.conftest import ROOT
from tests.support import training_process
from tests.support.training_process import isolate_process_state, simulate_restart  # noqa: F401

pytestmark = training_process.WARNING_FILTERS

PROGRAM = (ROOT / "tests/programs/training_loop.py").read_text()


class Crash(Exception):
    pass


@pytest.fixture
def run_program(tmp_path, monkeypatch):
    """Runs `main` like a new process that sets no seed. Returns the steps of each loop, by name."""
    entropy = random.Random(0)

    def run(main, crash_point=None, attempt="", source=PROGRAM, **variables):
        def crash_at(point):
            if point == crash_point:
                raise Crash

        simulate_restart()
        monkeypatch.setenv(ATTEMPT_VARIABLE, attempt)
        monkeypatch.setattr(torch.cuda._lazy_seed_tracker, "manual_seed_all_cb", None)
        torch.default_generator.manual_seed(entropy.getrandbits(62) | 1 << 62)
        random.seed(entropy.getrandbits(128))
        namespace = {"__name__": "program", "results": {}, "options": {"gain": 1}} | variables
        namespace |= {"torch": torch, "random": random, "resumable_steps": resumable_steps}
        namespace |= {"state_dir": tmp_path, "crash_at": crash_at}
        # In a thread, the test's own lines and loops are not on the program's call stack.
        with ThreadPoolExecutor(1) as executor, suppress(Crash):
            executor.submit(exec, source + main, namespace).result()
        return namespace["results"]

    return run


ALL_STEPS = [0, 1, 2, 3]


@pytest.mark.parametrize("weights", [(None, None), (1.0, -5.0)], ids=["random", "pretrained"])
@pytest.mark.parametrize(
    "attempts", [("", ""), ("a:1", "b:2"), ("a:1", "a:1")], ids=["none", "other", "same attempt"]
)
def test_second_unseeded_run_is_refused_after_a_finished_loop(run_program, weights, attempts):
    main = "train(0, create_model(weight=weight))"
    assert run_program(main, attempt=attempts[0], weight=weights[0]) == {0: ALL_STEPS}
    with pytest.raises(DifferentRun, match="other trainable weights"):
        run_program(main, attempt=attempts[1], weight=weights[1])


def test_restart_restores_a_finished_unseeded_loop_with_a_warning(run_program):
    run_program("train(0, create_model())", attempt="a:1")
    with pytest.warns(RuntimeWarning, match="training' had finished its 4 batches"):
        assert run_program("train(0, create_model())", attempt="a:2") == {0: []}


def test_unseeded_stages_resume_without_the_launcher(run_program):
    main = "for stage in range(3): train(stage, create_model())"
    assert run_program(main, (1, 2)) == {0: ALL_STEPS, 1: [0, 1]}
    with pytest.warns(RuntimeWarning, match="resuming the run .* other trainable weights"):
        assert run_program(main, (2, 1)) == {0: [], 1: [2, 3], 2: [0]}
    assert run_program(main) == {0: [], 1: [], 2: [1, 2, 3]}


@pytest.mark.filterwarnings("ignore:.*holds a finished loop")
@pytest.mark.parametrize("attempts", [("", ""), ("a:1", "a:2")], ids=["manual", "launcher"])
@pytest.mark.parametrize("crash_step", [0, 2])
@pytest.mark.parametrize(
    "arguments",
    ["create_model()", "create_model(seed=trial)", "create_model(seed=0), loss_scale=trial + 1"],
)
def test_sweep_that_skips_finished_trials_resumes(run_program, arguments, crash_step, attempts):
    main = f"for trial in trials: train(trial, {arguments})"
    run_program(main, (2, crash_step), attempts[0], trials=[0, 1, 2, 3])
    results = run_program(main, None, attempts[1], trials=[2, 3])
    assert results == {2: ALL_STEPS[crash_step:], 3: ALL_STEPS}


def test_seeded_sweep_without_a_for_loop_resumes(run_program):
    main = "while trials: train(trials[0], create_model(seed=trials.pop(0)))"
    run_program(main, (1, 2), trials=[0, 1, 2])
    assert run_program(main, trials=[1, 2]) == {1: [2, 3], 2: ALL_STEPS}


@pytest.mark.parametrize("crash_point", [None, (0, 2)], ids=["finished", "unfinished"])
@pytest.mark.parametrize(
    "edit", [("loss = loss_scale *", "loss = loss_scale /"), ("square", "abs"), ("MSE", "L1")]
)
def test_run_with_another_loss_function_is_refused(run_program, edit, crash_point):
    main = "train(0, create_model(seed=0))"
    run_program(main, crash_point)
    with pytest.raises(DifferentRun, match="loop's code differed"):
        run_program(main, source=PROGRAM.replace(*edit))


@pytest.mark.parametrize("attempts", [("", ""), ("a:1", "a:2")], ids=["manual", "launcher"])
def test_unfinished_loop_is_refused_if_an_argument_changes_its_inputs(
    run_program, monkeypatch, attempts
):
    main = "train(0, create_model(seed=0))"
    monkeypatch.setattr("sys.argv", ["train.py"])
    run_program(main, (0, 2), attempts[0])
    monkeypatch.setattr("sys.argv", ["train.py", "--option"])
    with pytest.raises(DifferentRun, match="other arguments and another value of 'options"):
        run_program(main, None, attempts[1], options={"gain": 2})
    assert run_program(main, None, attempts[1]) == {0: [2, 3]}


def test_finished_loop_with_other_inputs_is_trained_again(run_program):
    main = "train(0, create_model(seed=0))"
    run_program(main)
    with pytest.warns(RuntimeWarning, match="trains from its start in .*training-2"):
        assert run_program(main, (0, 2), options={"gain": 2}) == {0: [0, 1]}
    assert run_program(main, options={"gain": 2}) == {0: [2, 3]}
    assert [run_program(main), run_program(main, options={"gain": 2})] == [{0: []}, {0: []}]


@pytest.mark.parametrize("attempts", [("", ""), ("a:1", "a:2")], ids=["manual", "launcher"])
def test_run_names_and_comments_cause_no_refusal(run_program, attempts):
    main = """
class Logger:
    def log(self): return RUN_NAME
logger, model = Logger(), create_model()
optimizer = torch.optim.SGD(model.parameters())
results[0] = []
for step in resumable_steps(model, optimizer, range(4), state_dir=state_dir):
    crash_at(step)
    message = f"{RUN_NAME} {logger.log()}"
    optimizer.step()
    results[0].append(step)
"""
    run_program(main, 2, attempts[0], RUN_NAME="first")
    assert run_program("# comment\n" + main, None, attempts[1], RUN_NAME="second") == {0: [2, 3]}


@pytest.mark.parametrize("crash_point", [None, (0, 2)], ids=["finished", "unfinished"])
def test_run_with_another_python_seed_is_refused(run_program, crash_point):
    main = "random.seed(seed); random.random(); train(0, create_model(seed=0))"
    run_program(main, crash_point, seed=1)
    with pytest.raises(DifferentRun, match="another seed of Python's generator"):
        run_program(main, seed=2)
    assert run_program(main, seed=1) == {0: [2, 3] if crash_point else []}


def test_finished_loop_is_refused_if_it_drew_from_an_unseeded_generator(run_program):
    main, source = "train(0, create_model(seed=0))", PROGRAM.replace("1.0", "random.random()")
    run_program(main, source=source)
    with pytest.raises(DifferentRun, match="another state of Python's generator"):
        run_program(main, source=source)


@pytest.mark.parametrize("draw_count", [0, 1, 312, 313, 20_000])
@pytest.mark.parametrize("seed", [0, 42, 2**32 - 1, 2**100 + 12345])
def test_python_seed_is_recovered_from_the_state(seed, draw_count):
    random.seed(seed)
    for _ in range(draw_count):
        random.random()
    assert randomness.find_python_seed() == (seed if seed < 2**32 else None)
