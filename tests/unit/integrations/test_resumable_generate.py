"""generate() after a crash. Each call has a new tiny model, as a new process would."""

import copy
import os
import pickle
import shutil
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers.models.qwen3 import modeling_qwen3

from concordia import SessionError
from concordia.integrations.huggingface import decode_history, resumable
from concordia.integrations.huggingface.code_digest import compute_code_digest
from concordia.integrations.huggingface.identity import compute_digest
from concordia.log.directory import LOG_NAME
from tests.conftest import ROOT
from tests.support.resumption import create_tiny_model, record_computed_positions

pytestmark = pytest.mark.filterwarnings("error:this generate")

PROMPT = torch.arange(1, 21).view(2, 10)
SETTINGS = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}


class Crash(Exception):
    pass


class Streamer:
    def __init__(self, crash_after=None):
        self.outputs, self.crash_after = [], crash_after

    def put(self, tokens):
        if len(self.outputs) == self.crash_after:
            raise Crash
        self.outputs.append(tokens.tolist())

    def end(self):
        self.outputs.append("end")


def generate_answer(model, prompt=PROMPT, seed=1, crash_after=None, **settings):
    """Returns a digest of all of a generation's outputs, and the positions that it computed."""
    torch.manual_seed(seed)
    streamer = Streamer(crash_after)
    with record_computed_positions(model) as computed:
        output = model.generate(input_ids=prompt, streamer=streamer, **SETTINGS | settings)
    (cache,) = (each for each in output.values() if isinstance(each, transformers.Cache))
    states = [(layer.keys, layer.values) for layer in cache.layers]
    return compute_digest([output.sequences, output.logits, states, streamer.outputs]), computed


def generate_until_crash(model, crash_after=5, **settings):
    with pytest.raises(Crash):
        generate_answer(model, crash_after=crash_after, **settings)


def create_qwen():
    return create_tiny_model("cpu")


@pytest.fixture
def restart(tmp_path):
    """Returns a new resumable model with the test's state directory, as a new process would."""
    return lambda **options: resumable(create_qwen(), tmp_path, **options)


def create_lora_model():
    return get_peft_model(create_qwen(), LoraConfig(init_lora_weights=False)).eval()


MODELS = {
    "qwen": create_qwen,
    "bfloat16": lambda: create_qwen().bfloat16(),
    "lora": create_lora_model,
    "sliding": lambda: create_tiny_model("cpu", transformers.MistralConfig, sliding_window=4),
    "softcap": lambda: create_tiny_model("cpu", transformers.Gemma2Config, sliding_window=12),
    "experts": lambda: create_tiny_model("cpu", transformers.MixtralConfig, num_local_experts=3),
    "gpt2": lambda: create_tiny_model("cpu", transformers.GPT2Config),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(decode_history, "BLOCK_POSITIONS", 4)


@pytest.mark.parametrize("create_model", MODELS.values(), ids=MODELS)
def test_resumed_generation_is_bit_identical(create_model, tmp_path):
    expected, _ = generate_answer(create_model(), do_sample=True)
    random_state = torch.get_rng_state()
    generate_until_crash(resumable(create_model(), tmp_path), do_sample=True)
    assert generate_answer(resumable(create_model(), tmp_path), do_sample=True) == (
        expected,
        [1, 1, 1],
    )
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "settings",
    [
        {"attention_mask": (PROMPT > 3).long()},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 7},
        {"do_sample": True, "num_return_sequences": 2, "top_p": 0.9},
        {"prefill_chunk_size": 4},
        {"prompt": PROMPT[:1, :1]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_hold_across_two_crashes(settings, restart):
    expected, _ = generate_answer(create_qwen(), **settings)
    for crash_after in (1, 6):
        generate_until_crash(restart(), crash_after, **settings)
    assert generate_answer(restart(), **settings) == (expected, [1, 1])


def test_finished_sequence_stays_finished(restart):
    eos_token = create_qwen().generate(PROMPT, max_new_tokens=1)[0, -1].item()
    generate_until_crash(restart(), eos_token_id=eos_token)
    expected, _ = generate_answer(create_qwen(), eos_token_id=eos_token)
    assert generate_answer(restart(), eos_token_id=eos_token) == (expected, [1, 1, 1])


def test_unseeded_program_resumes_its_generation(restart):
    model, first = restart(seeded=False), Streamer(crash_after=5)
    torch.seed()
    with pytest.raises(Crash):
        model.generate(PROMPT, do_sample=True, streamer=first, **SETTINGS)
    model, second = restart(seeded=False), Streamer()
    torch.seed()
    model.generate(PROMPT, do_sample=True, streamer=second, **SETTINGS)
    assert second.outputs[:5] == first.outputs


@pytest.mark.parametrize("seed", [2**32, 2**64 - 2, -2])
def test_large_seed_resumes_only_its_own_generation(seed, restart):
    generate_until_crash(restart(seeded=True), seed=seed, do_sample=True)
    with pytest.warns(RuntimeWarning, match="seeded=False if the program sets none"):
        other = generate_answer(restart(), seed=seed + 1, do_sample=True)
    assert other == generate_answer(create_qwen(), seed=seed + 1, do_sample=True)
    expected, _ = generate_answer(create_qwen(), seed=seed, do_sample=True)
    model = restart(seeded=True)
    assert generate_answer(model, seed=seed, do_sample=True) == (expected, [1, 1, 1])


def test_decode_history_of_another_format_is_ignored_and_kept(restart, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(decode_history, "FORMAT", decode_history.FORMAT + 1)
        generate_until_crash(restart())
    assert generate_answer(restart()) == generate_answer(create_qwen())
    assert len(list(tmp_path.iterdir())) == 1


def perturb_weight(model):
    model.get_base_model().model.layers[1].mlp.up_proj.weight.data[3, 5] += 1e-6


def rescale_adapter(model):
    model.get_base_model().model.layers[0].self_attn.q_proj.scaling["default"] = 2.0


@pytest.mark.parametrize(
    ("change", "settings"),
    [
        (None, {"prompt": PROMPT + (PROMPT == 20)}),
        (None, {"attention_mask": (PROMPT > 1).long()}),
        (None, {"temperature": 0.99}),
        (None, {"seed": 2}),
        (perturb_weight, {}),
        (rescale_adapter, {}),
        (lambda model: model.base_model.disable_adapter_layers(), {}),
        (lambda model: model.set_attn_implementation("eager"), {}),
        (lambda model: model.generation_config.update(repetition_penalty=1.1), {}),
    ],
)
def test_different_call_neither_uses_nor_changes_the_state(change, settings, tmp_path):
    generate_until_crash(resumable(create_lora_model(), tmp_path), do_sample=True)
    baseline, other = create_lora_model(), resumable(create_lora_model(), tmp_path)
    for model in (baseline, other) if change else ():
        change(model)
    assert generate_answer(other, do_sample=True, **settings) == generate_answer(
        baseline, do_sample=True, **settings
    )
    assert generate_answer(resumable(create_lora_model(), tmp_path), do_sample=True)[1] == [1, 1, 1]


def test_replay_stops_where_a_processor_chooses_another_token(restart):
    def shift_scores(tokens, scores):
        return scores.roll(1, -1) if tokens.shape[1] == 12 else scores

    generate_until_crash(restart())
    expected, _ = generate_answer(create_qwen(), logits_processor=[shift_scores])
    assert generate_answer(restart(), logits_processor=[shift_scores]) == (expected, [1] * 5)


def test_model_resumes_its_own_call_after_others(restart, tmp_path):
    model = resumable(resumable(create_qwen(), tmp_path / "unused"), tmp_path)
    generate_answer(model, PROMPT + 1)
    generate_until_crash(model)
    assert generate_answer(restart())[1] == [1, 1, 1]


@pytest.mark.parametrize(
    "copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_copy_uses_its_own_weights(restart, copy_model):
    baseline, clone = create_qwen(), copy_model(restart())
    for model in (baseline, clone):
        model.model.norm.weight.data *= 2
    generate_until_crash(clone)
    assert generate_answer(clone) == (generate_answer(baseline)[0], [1, 1, 1])


@pytest.mark.parametrize(
    ("change", "settings", "reason"),
    [
        (None, {"num_beams": 2}, "beam search"),
        (None, {"prompt_lookup_num_tokens": 2}, "assisted"),
        (None, {"use_cache": False}, "default cache"),
        (None, {"cache_implementation": "static"}, "default cache"),
        (None, {"output_hidden_states": True}, "returns more"),
        (None, {"inputs_embeds": torch.ones(1, 10, 64)}, "embeddings"),
        (torch.nn.Module.train, {}, "training mode"),
        (lambda model: model.model.norm.register_forward_hook(lambda *_: None), {}, "hook"),
    ],
)
def test_unsupported_call_runs_unprotected_with_a_warning(
    change, settings, reason, restart, tmp_path
):
    baseline, protected = create_qwen(), restart()
    for model in (baseline, protected) if change else ():
        change(model)
    with pytest.warns(RuntimeWarning, match=f"not resumable: .*{reason}"):
        output = protected.generate(PROMPT[:1], max_new_tokens=4, **settings)
    assert torch.equal(output, baseline.generate(PROMPT[:1], max_new_tokens=4, **settings))
    assert not any(tmp_path.iterdir())


def test_damaged_log_warns_once_and_the_output_is_correct(restart, tmp_path):
    expected = generate_answer(create_qwen())
    generate_until_crash(restart())
    (log,) = tmp_path.glob(f"*/{LOG_NAME}")
    os.truncate(log, 5000)
    with pytest.warns(RuntimeWarning, match="truncated"):
        assert generate_answer(restart()) == expected
    assert generate_answer(restart()) == expected


def test_full_log_does_not_stop_generation(restart, monkeypatch):
    monkeypatch.setenv("CONCORDIA_STATE_BUDGET", "256KiB")
    prompt = torch.arange(1, 401).view(2, -1)
    with pytest.warns(RuntimeWarning, match="budget"):
        assert generate_answer(restart(), prompt) == generate_answer(create_qwen(), prompt)


def test_unfinished_generations_are_bounded(restart, tmp_path, monkeypatch):
    monkeypatch.setattr(decode_history, "MAX_UNFINISHED_COUNT", 2)
    (tmp_path / "generate-mine").mkdir()
    model = restart()
    for shift in range(4):
        generate_until_crash(model, prompt=PROMPT + shift)
    assert len(list(tmp_path.iterdir())) == 3
    assert generate_answer(model, PROMPT + 3)[1] == [1, 1, 1]


def test_invalid_arguments_are_rejected_before_generation(tmp_path, monkeypatch):
    monkeypatch.delenv("CONCORDIA_STATE_DIR", raising=False)
    with pytest.raises(SessionError, match="CONCORDIA_STATE_DIR"):
        resumable(create_qwen())
    with pytest.raises(ValueError, match="state_dir is empty"):
        resumable(create_qwen(), "")
    with pytest.raises(TypeError, match="Linear is not a decoder-only"):
        resumable(torch.nn.Linear(1, 1), tmp_path)


@pytest.mark.parametrize("size", [5, 8192, 3 * 8192 + 1])
def test_digest_detects_sign_flips_and_permutations(size):
    weights = torch.randn(size + 1, generator=torch.Generator().manual_seed(0))[1:]
    variants = [weights, -weights, weights.flip(0), weights.roll(2), weights.view(1, -1)]
    for index in (0, size // 2, size - 1):
        variants.append(weights.clone())
        variants[-1][index] *= -1
    assert len({compute_digest(each) for each in variants}) == len(variants)
    assert compute_digest(weights) == compute_digest(weights.clone())


def test_negated_bfloat16_column_is_another_model(tmp_path):
    def create_model(is_negated):
        model = create_tiny_model("cpu", hidden_size=128, intermediate_size=256).bfloat16()
        if is_negated:  # column 3 holds bit 63 of a 64-bit word, which cancels out in plain sums
            model.model.layers[0].mlp.up_proj.weight.data[:, 3].neg_()
        return model

    generate_until_crash(resumable(create_model(False), tmp_path))
    assert generate_answer(resumable(create_model(True), tmp_path)) == generate_answer(
        create_model(True)
    )


@pytest.mark.parametrize(
    ("target", "name", "replacement"),
    [
        (modeling_qwen3.Qwen3MLP, "forward", lambda self, hidden: hidden),
        (modeling_qwen3, "rotate_half", lambda hidden: hidden),
        (torch.nn.functional, "silu", lambda hidden, inplace=False: hidden),
        (torch.nn.Linear, "forward", lambda self, hidden: 2 * hidden @ self.weight.T),
    ],
    ids=["method", "helper function", "torch function", "torch class"],
)
def test_patched_code_is_another_model(target, name, replacement, restart, monkeypatch):
    generate_until_crash(restart())
    with monkeypatch.context() as patch:
        patch.setattr(target, name, replacement)
        assert generate_answer(restart()) == generate_answer(create_qwen())
    assert generate_answer(restart())[1] == [1, 1, 1]


LAYER_SOURCE = """
SCALE = 2
def shift(value, offset=3):
    return value + offset
class Layer(torch.nn.Module):
    factor = 4
    def __init__(self):
        super().__init__()
        self.options = SimpleNamespace(gain=5, unused=6)
        self.activation = lambda value: value * 7
    def scale(self, value):
        return value * SCALE * self.factor * self.options.gain * 8
    def forward(self, value):
        return self.activation(shift(self.scale(value))) * 9
"""


def test_code_digest_covers_what_forward_reaches_and_nothing_else():
    def hash_source(source):
        namespace = {"__name__": "layers", "torch": torch, "SimpleNamespace": SimpleNamespace}
        exec(source, namespace)
        return compute_code_digest(namespace["Layer"]())

    original = hash_source(LAYER_SOURCE)
    edited = {digit: hash_source(LAYER_SOURCE.replace(digit, "1")) for digit in "23456789"}
    assert [digit for digit in edited if edited[digit] == original] == ["6"]
    assert hash_source("# a comment\n\n" + LAYER_SOURCE) == original


def compute_layer_digest(expression, **variables):
    """Returns the digest of a module whose `forward` evaluates `expression` with these globals."""
    namespace = {"__name__": "layers", **variables}
    exec(f"def forward(self, x): return {expression}", namespace)
    layer = type("Layer", (torch.nn.Module,), {"forward": namespace["forward"]})()
    layer.mode = "varying" if "self.mode" in expression else ""
    return compute_code_digest(layer)


@pytest.mark.parametrize(
    ("expression", "is_compared"),
    [
        ("x.t()", False),
        ("x.t() * options.scale", False),
        ("x * t", True),
        ("x * options.t", True),
        ("x * (options if x else x).t", True),
        ("x * config['warmup']", False),
        ("x * config.get('warmup')", False),
        ("max(config['warmup'], x[0])", False),
        ("(lambda given: given['warmup'])(config)", False),
        ("x * nested['inner']['warmup']", False),
        ("x * config['varying']", True),
        ("x * nested['inner']['varying']", True),
        ("print(config)", True),
        ("config['warmup'] * (lambda given: given[self.mode])(config)", True),
        ("config['warmup'] * config[x]", True),
        ("config['warmup'] * config.get(x)", True),
        ("config['warmup'] * sum(config.values())", True),
        ("config['warmup'] * x(**config)", True),
    ],
)
def test_code_digest_covers_only_the_globals_and_keys_that_are_read(expression, is_compared):
    def hash_with_value(value):
        options = ModuleType("options")
        vars(options).update(t=value, scale=2)
        config = {"warmup": 10, "varying" if is_compared else "run_name": value}
        variables = {"t": value, "options": options, "config": config, "nested": {"inner": config}}
        return compute_layer_digest(expression, **variables)

    assert (hash_with_value(1) != hash_with_value(2)) == is_compared


def test_code_digest_is_the_same_in_another_process_and_after_use():
    code = f"from {__name__} import *; print(compute_code_digest(create_lora_model()))"
    generate_answer(model := create_lora_model())
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert output.strip() == compute_code_digest(model)


def test_format_1_generation_is_refused_by_name_and_kept(restart, tmp_path):
    shutil.copytree(ROOT / "tests/states/huggingface-format-1", tmp_path, dirs_exist_ok=True)
    (directory,) = tmp_path.glob("generate-*")
    with pytest.warns(RuntimeWarning, match=f"{directory.name}' is not resumed"):
        assert generate_answer(restart()) == generate_answer(create_qwen())
    assert (directory / LOG_NAME).exists()
