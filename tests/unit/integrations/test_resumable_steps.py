"""LoRA training after a crash, and both integrations after a real SIGKILL."""

import json
import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers.optimization import Adafactor, get_cosine_schedule_with_warmup

from concordia import LogTooNew
from concordia.integrations.huggingface import DifferentRun, resumable_steps, training
from concordia.settings import ATTEMPT_VARIABLE
from tests.conftest import ROOT
from tests.support import resumption, training_process
from tests.support.legacy_states import create_linear_training_state, train_linear_model
from tests.support.training_process import isolate_process_state, simulate_restart  # noqa: F401

pytestmark = training_process.WARNING_FILTERS

DATA = torch.randint(500, (6, 8), generator=torch.Generator().manual_seed(0))


def test_generation_and_training_survive_sigkill(tmp_path):
    resumption.check_resumption("cpu", tmp_path)


def collate_with_noise(rows):
    """A collator that draws from every generator."""
    return (
        torch.stack(rows) + random.randrange(9) + np.random.randint(9) + torch.randint(9, ())
    ) % 500


class TrainingRun:
    def __init__(self, optimizer=torch.optim.AdamW, data=DATA, lr=1e-2, alpha=8, **loading):
        random.seed(0)
        np.random.seed(0)
        config = LoraConfig(r=2, lora_alpha=alpha, lora_dropout=0.2)
        self.model = get_peft_model(resumption.create_tiny_model("cpu"), config).train()
        self.optimizer = optimizer(self.model.parameters(), lr=lr)
        self.scheduler = get_cosine_schedule_with_warmup(self.optimizer, 2, 9)
        self.loader = DataLoader(data, **{"batch_size": 2, "shuffle": True} | loading)

    def train(self, directory=None, stop=None, accumulate=1, epochs=3, **options):
        batches = (batch for _ in range(epochs) for batch in self.loader)
        if directory:
            parts = self.model, self.optimizer, self.loader, self.scheduler
            simulate_restart()
            batches = resumable_steps(*parts, epochs=epochs, state_dir=directory, **options)
        losses = []
        for batch in batches:
            if len(losses) == stop:
                break
            loss = self.model(batch, labels=batch).loss
            loss.backward()
            losses.append(loss.item())
            if len(losses) % accumulate == 0:
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
        return losses

    @property
    def weights(self):
        return torch.cat([each.flatten() for each in self.model.parameters()]).tolist()


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"collate_fn": collate_with_noise},
        lambda: {"generator": torch.Generator().manual_seed(5)},
        lambda: {"optimizer": lambda *args, lr: Adafactor(*args, lr=lr, relative_step=False)},
        lambda: {"optimizer": torch.optim.SGD},
    ],
    ids=["noisy", "own generator", "replaced state", "no state"],
)
def test_losses_are_identical_across_two_crashes(options, tmp_path):
    expected = TrainingRun(**options()).train()
    assert [
        loss for stop in (3, 2, None) for loss in TrainingRun(**options()).train(tmp_path, stop)
    ] == expected


@pytest.mark.parametrize(("accumulate", "every"), [(2, 1), (1, 2)])
def test_resumes_from_the_last_saved_step_of_the_optimizer(accumulate, every, tmp_path):
    expected = TrainingRun().train(accumulate=accumulate)
    TrainingRun().train(tmp_path, 5, accumulate, every=every)
    assert TrainingRun().train(tmp_path, None, accumulate, every=every) == expected[4:]


def test_finished_run_restores_its_adapter_and_can_be_extended(tmp_path):
    first = TrainingRun()
    first.train(tmp_path, epochs=1, every=2)
    resumed = TrainingRun()
    assert resumed.train(tmp_path, epochs=1) == []
    assert resumed.weights == first.weights
    assert TrainingRun().train(tmp_path) == TrainingRun().train()[3:]


@pytest.mark.parametrize(
    ("change", "epochs", "cause"),
    [
        ({"alpha": 16}, 3, "model differed"),
        ({"lr": 0.1}, 3, "optimizer differed"),
        ({"optimizer": torch.optim.Adam}, 3, "optimizer differed"),
        ({"data": (DATA + 1) % 500}, 3, "other batches"),
        ({}, 1, "4 batches, and this one has 3"),
    ],
)
def test_another_runs_state_is_refused_and_nothing_changes(change, epochs, cause, tmp_path):
    TrainingRun().train(tmp_path, stop=4)
    other = TrainingRun(**change)
    before = other.weights
    with pytest.raises(DifferentRun, match=cause):
        other.train(tmp_path, epochs=epochs)
    assert other.weights == before
    assert TrainingRun().train(tmp_path) == TrainingRun().train()[4:]


def test_late_high_precision_state_and_running_statistics_are_restored(tmp_path):
    def train(stop):
        simulate_restart()
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2)).bfloat16()
        optimizer = torch.optim.Adam(model.parameters())
        for step in resumable_steps(model, optimizer, range(stop), state_dir=tmp_path):
            model[: 1 + step](torch.randn(3, 2).bfloat16()).sum().backward()
            optimizer.step()
            optimizer.state[model[0].bias]["precise"] = torch.tensor(1.0001)
        return model.state_dict(), optimizer.state_dict()["state"]

    torch.testing.assert_close(train(3), train(3), rtol=0, atol=0)


def train_with_two_optimizers(directory, stop, pass_both=True):
    simulate_restart()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    optimizers = [torch.optim.Adam(layer.parameters()) for layer in model]
    others = optimizers[1:] if pass_both else []
    for _ in resumable_steps(model, optimizers[0], range(stop), *others, state_dir=directory):
        model(torch.randn(3, 2)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def test_second_optimizers_weights_are_restored(tmp_path):
    expected = train_with_two_optimizers(tmp_path / "whole", 4)
    train_with_two_optimizers(tmp_path, 2)
    torch.testing.assert_close(train_with_two_optimizers(tmp_path, 4), expected, rtol=0, atol=0)


def test_changed_but_unsaved_weight_warns_once(tmp_path):
    with pytest.warns(RuntimeWarning, match="changes '1.weight', which is not saved") as caught:
        train_with_two_optimizers(tmp_path, 3, pass_both=False)
    assert len(caught) == 1
    with pytest.raises(DifferentRun, match=r"changed '1\.weight', which is not saved"):
        train_with_two_optimizers(tmp_path, 4, pass_both=False)


def test_newer_training_format_is_rejected(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(training, "FORMAT", training.FORMAT + 1)
        train_with_two_optimizers(tmp_path, 1)
    with pytest.raises(LogTooNew, match=f"training state has format {training.FORMAT + 1}"):
        train_with_two_optimizers(tmp_path, 2)


def test_batches_of_any_kind_pass_through(tmp_path):
    model = torch.nn.Linear(1, 1)
    batches = [DATA[:1, 3], DATA[:0], DATA.to_sparse(), {"text": ["a"]}, None, object()]
    steps = resumable_steps(model, torch.optim.SGD(model.parameters()), batches, state_dir=tmp_path)
    assert list(map(id, steps)) == list(map(id, batches))


def test_loops_that_would_skip_work_are_refused(tmp_path):
    run = TrainingRun()
    with pytest.raises(ValueError, match="exhausted after one epoch"):
        resumable_steps(run.model, run.optimizer, iter(run.loader), epochs=2, state_dir=tmp_path)
    run.train(tmp_path, epochs=1)
    with pytest.raises(ValueError, match="pass `epochs`"):
        run.train(tmp_path, epochs=1)


def train_adapter(state_dir=None, seeds=(0, 0, 0), loss_scale=1, data=(1, 2, 3, 4), **options):
    """Returns the step count and the final weights. `seeds` are for weights, dropout and NumPy."""
    torch.manual_seed(seeds[0])
    model = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(seeds[1])
    np.random.seed(seeds[2])
    batches, step_count = [torch.full((4, 8), float(value)) for value in data], 0
    if state_dir:
        batches = resumable_steps(model, optimizer, batches, state_dir=state_dir, **options)
    for batch in batches:
        (loss_scale * model(batch + np.random.rand()).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        step_count += 1
    return step_count, model[1].weight.tolist()


def test_each_loop_of_a_process_has_its_own_state(tmp_path):
    sweep = [{}, {"seeds": (1, 0, 0)}, {"seeds": (0, 1, 0)}, {"loss_scale": 2}]
    expected = [train_adapter(**options) for options in sweep]
    assert [train_adapter(tmp_path, **options) for options in sweep[:3]] == expected[:3]
    simulate_restart()
    restored = [(0, weights) for _, weights in expected[:3]]
    assert [train_adapter(tmp_path, **options) for options in sweep] == [*restored, expected[3]]


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({}, {"seeds": (1, 0, 0)}, "other trainable weights"),
        ({}, {"seeds": (0, 1, 0)}, "another seed"),
        ({"seeds": (0, 2**60, 0)}, {"seeds": (0, 2**60 + 1, 0)}, "another seed"),
        ({}, {"seeds": (0, 0, 1)}, "NumPy's generator"),
        ({}, {"data": (1, 9, 3, 4)}, "other batches"),
    ],
)
def test_run_with_another_start_or_other_data_is_refused(tmp_path, first, second, cause):
    train_adapter(tmp_path, **first)
    simulate_restart()
    with pytest.raises(DifferentRun, match=cause):
        train_adapter(tmp_path, **second)


def test_seeded_option_overrides_the_detection_of_seeds(tmp_path):
    random.seed(0)
    _, weights = train_adapter(tmp_path)
    simulate_restart()
    random.seed(1)
    with pytest.raises(DifferentRun, match="Python's generator"):
        train_adapter(tmp_path, seeded=True)
    assert train_adapter(tmp_path, (1, 1, 1), seeded=False) == (0, weights)


def test_program_that_calls_torch_seed_resumes(tmp_path, monkeypatch):
    def train(step_count):
        monkeypatch.setenv(ATTEMPT_VARIABLE, f"run:{step_count}")
        simulate_restart()
        torch.seed()
        return train_linear_model(*create_linear_training_state(seed=None), step_count, tmp_path)

    assert [train(2), train(5)] == [[0, 1], [2, 3, 4]]


def test_unseeded_loop_does_not_resume_an_unfinished_loop_of_its_process(tmp_path):
    def train_one_step():
        model, optimizer = create_linear_training_state(seed=None)
        for step in resumable_steps(model, optimizer, range(3), state_dir=tmp_path):
            if step:
                break
            optimizer.step()

    torch.seed()
    train_one_step()
    with pytest.raises(DifferentRun, match="other trainable weights"):
        train_one_step()


def test_unseeded_program_resumes_in_a_new_process(tmp_path):
    code = f"""if True:
        import json, os, sys
        from tests.support.legacy_states import create_linear_training_state, train_linear_model
        states = [create_linear_training_state(seed=None) for _ in range(2)]
        counts = 2, int(sys.argv[1])
        steps = [train_linear_model(*states[i], counts[i], {str(tmp_path)!r}) for i in (0, 1)]
        print(json.dumps(steps))"""
    outputs = [
        subprocess.check_output(
            [sys.executable, "-c", code, n],
            cwd=ROOT,
            env=os.environ | {ATTEMPT_VARIABLE: f"run:{n}"},
        )
        for n in "35"
    ]
    assert list(map(json.loads, outputs)) == [[[0, 1], [0, 1, 2]], [[], [3, 4]]]


@pytest.mark.parametrize("audit", [True, False])
def test_frozen_tensors_that_the_loop_writes_are_restored(tmp_path, audit):
    def train(step_count, state_dir):
        simulate_restart()
        model, optimizer = create_linear_training_state()
        model.register_buffer("history", torch.zeros(0))
        for _ in resumable_steps(
            model, optimizer, range(step_count), state_dir=state_dir, audit=audit
        ):
            loss = model(torch.ones(128)).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            (model[0].weight.data if audit else model[0].weight)[:, 3].mul_(0.5)
            model.history = torch.cat([model.history, loss.detach()[None]])
        return model.state_dict()

    train(2, tmp_path)
    torch.testing.assert_close(train(4, tmp_path), train(4, tmp_path / "whole"), rtol=0, atol=0)


def test_run_with_other_model_code_is_refused_unless_allowed(tmp_path, monkeypatch):
    expected = train_adapter(tmp_path)
    simulate_restart()
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, input: input)
    with pytest.raises(DifferentRun, match="code differed"):
        train_adapter(tmp_path)
    assert train_adapter(tmp_path, compare_code=False) == (0, expected[1])


def test_run_with_another_schedule_is_refused(tmp_path):
    TrainingRun().train(tmp_path, stop=2)
    other = TrainingRun()
    other.scheduler = get_cosine_schedule_with_warmup(other.optimizer, 2, 90)
    with pytest.raises(DifferentRun, match="code differed"):
        other.train(tmp_path)


def test_checkpoint_that_fails_before_a_break_sets_the_exit_status(tmp_path, monkeypatch):
    def fail_commit(*_):
        raise OSError("the disk is broken")

    failures = []
    monkeypatch.setattr("concordia.log.StateDirectory.commit", fail_commit)
    monkeypatch.setattr("concordia.session.exit_status.record_failure", failures.append)
    TrainingRun().train(tmp_path, stop=1)
    assert list(map(str, failures)) == ["the disk is broken"] * 2  # the writer's, and the loop's


def test_format_1_training_state_is_migrated(tmp_path):
    def train(step_count, state_dir, seed=0):
        simulate_restart()
        model, optimizer = create_linear_training_state(seed=0)
        torch.manual_seed(seed)
        np.random.seed(0)
        steps = train_linear_model(model, optimizer, step_count, state_dir)
        return steps, model[1].weight.tolist()

    shutil.copytree(ROOT / "tests/states/huggingface-format-1", tmp_path, dirs_exist_ok=True)
    with pytest.raises(DifferentRun, match="another seed"):
        train(4, tmp_path, seed=1)
    assert train(4, tmp_path)[0] == [3]
    assert train(6, tmp_path) == ([4, 5], train(6, tmp_path / "whole")[1])
