"""Makes `generate()` resumable by saving the decoder's outputs.

transformers' own loop always runs, from the first token. While the decoder gets the same tokens as
before the crash, the decode history supplies its output and refills the KV cache. So sampling,
logits processors, stopping criteria and streamers pass through the same states as in the first run.
"""

import inspect
import sys
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from concordia.integrations.huggingface.code_digest import compute_code_digest
from concordia.integrations.huggingface.decode_history import DecodeHistory
from concordia.integrations.huggingface.identity import compute_model_digest
from concordia.integrations.huggingface.randomness import MAX_USER_SEED
from concordia.integrations.huggingface.state_directory import (
    StateDirectoryPath,
    create_state_root,
    require_one_rank,
)
from concordia.log import LogError
from concordia.parity.store.checksums import UnidentifiableError
from concordia.session import SessionError

# They act on the decoder only through the tokens, which are compared at every step.
_IGNORED_ARGUMENTS = {
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "tokenizer",
}
_ASSISTED_SETTINGS = ("prompt_lookup_num_tokens", "assistant_early_exit")


class _UnsupportedError(Exception):
    """This call cannot be made resumable."""


_PROTECTION_ERRORS = _UnsupportedError, UnidentifiableError, SessionError, LogError, OSError
_current_generation: ContextVar["_Generation | None"] = ContextVar("generation", default=None)


def resumable[Model: torch.nn.Module](
    model: Model, state_dir: StateDirectoryPath = None, *, seeded: bool | None = None
) -> Model:
    """Makes `model.generate()` resume the same call from an earlier process.

    A sampled call is the same only if its random state is. With `seeded=False` any state matches,
    and the call restores the state that the saved generation started with.
    """
    root = create_state_root(state_dir)
    base_model = model.get_base_model() if hasattr(model, "peft_type") else model
    if (
        not isinstance(base_model, transformers.GenerationMixin)
        or base_model.config.is_encoder_decoder
    ):
        raise TypeError(
            f"a {type(base_model).__name__} is not a decoder-only model with generate()"
        )
    generate = base_model.generate
    if getattr(generate, "func", None) is _generate:
        generate = generate.args[0]
    else:
        decoder = base_model.get_decoder()
        decoder.forward = _wrap_method(decoder.forward, _forward, decoder)
    base_model.generate = _wrap_method(generate, _generate, base_model, root, seeded)
    return model


def _wrap_method(method: Callable[..., Any], wrapper: Callable[..., Any], *bound: Any) -> Any:
    """Unlike a closure, it follows the model through a deep copy or a pickle.

    The method's annotations are not copied, since they cannot be pickled.
    """
    names = "__module__", "__name__", "__qualname__", "__doc__"
    return update_wrapper(partial(wrapper, method, *bound), method, names)


def _warn_not_resumable(reason: Exception) -> None:
    warnings.warn(f"this generate() is not resumable: {reason}", RuntimeWarning, stacklevel=3)


def _generate(
    generate: Callable[..., Any],
    model: Any,
    root: Path,
    seeded: bool | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    bound = inspect.signature(generate).bind(*args, **kwargs)
    arguments = bound.arguments | bound.arguments.get("kwargs", {})
    arguments.pop("kwargs", None)
    try:
        generation = _Generation(model, root, seeded, arguments)
    except _PROTECTION_ERRORS as reason:
        _warn_not_resumable(reason)
        return generate(*args, **kwargs)
    token, is_finished = _current_generation.set(generation), False
    try:
        result, is_finished = generate(*args, **kwargs), True
    finally:
        _current_generation.reset(token)
        generation.close(keep=not is_finished)
    return result


def _forward(forward: Callable[..., Any], decoder: Any, /, *args: Any, **kwargs: Any) -> Any:
    generation = None if torch.compiler.is_compiling() else _current_generation.get()
    compute = partial(forward, *args, **kwargs)
    if generation is None or generation.decoder is not decoder:
        return compute()
    cache = next((value for value in kwargs.values() if isinstance(value, Cache)), None)
    return generation.step(compute, args[0] if args else kwargs.get("input_ids"), cache)


class _Generation:
    """One call of generate(). After `_disable_protection`, the decoder runs unmodified."""

    def __init__(
        self, model: Any, root: Path, seeded: bool | None, arguments: dict[str, Any]
    ) -> None:
        def get_setting(name: str) -> Any:
            configs = arguments.get("generation_config"), model.generation_config
            values = arguments.get(name), *(getattr(config, name, None) for config in configs)
            return next((value for value in values if value is not None), None)

        require_one_rank()
        _require_repeatable(model)
        if (get_setting("num_beams") or 1) > 1 or any(map(get_setting, _ASSISTED_SETTINGS)):
            raise _UnsupportedError("beam search and assisted decoding rewrite the cache")
        self.decoder = model.get_decoder()
        self._cache: Cache | None = None
        self._position = 0

        prompt = get_setting("inputs") if "inputs" in arguments else get_setting("input_ids")
        generator = _get_default_generator(model.device if prompt is None else prompt.device)
        state, is_sampling = generator.get_state(), get_setting("do_sample")
        # A program's large seed looks like torch's random one, so the size only triggers a warning.
        if is_sampling and seeded is None and generator.initial_seed() >= MAX_USER_SEED:
            warnings.warn(
                "only a process with the same seed can resume this generate(): "
                "pass resumable() seeded=False if the program sets none, or else seeded=True",
                RuntimeWarning,
                stacklevel=3,
            )
        identity = [
            compute_model_digest(model),
            compute_code_digest(model),
            _describe_platform(model),
            {name: value for name, value in arguments.items() if name not in _IGNORED_ARGUMENTS},
            state if is_sampling and seeded is not False else None,
        ]
        self._history: DecodeHistory | None = DecodeHistory(root, identity, state)
        if is_sampling:
            generator.set_state(state)

    def step(self, compute: Callable[[], Any], tokens: Any, cache: Cache | None) -> Any:
        if self._cache is not None and cache is not self._cache:
            return compute()  # another sequence, such as classifier-free guidance's
        output = None
        try:
            if self._history:
                self._require_recordable(tokens, cache)
                self._cache, start = cache, self._position
                self._position += tokens.shape[1]
                output = self._replay(self._history, start, tokens, cache)
        except _UnsupportedError as reason:
            self._disable_protection(reason)
        if output is not None:
            return output
        output = compute()
        try:
            if self._history:
                self._record(self._history, tokens, cache, output)
        except _PROTECTION_ERRORS as reason:
            self._disable_protection(reason)
        return output

    def close(self, keep: bool) -> None:
        history, self._history = self._history, None
        if history:
            history.close(keep)

    def _disable_protection(self, reason: Exception) -> None:
        self.close(keep=False)
        _warn_not_resumable(reason)

    def _require_recordable(self, tokens: Any, cache: Any) -> None:
        if tokens is None:
            raise _UnsupportedError("the decoder is given embeddings, not tokens")
        supported_layer_types = DynamicLayer, DynamicSlidingWindowLayer
        if (
            type(cache) is not DynamicCache
            or cache.offloading
            or any(type(layer) not in supported_layer_types for layer in cache.layers)
        ):
            raise _UnsupportedError("it needs the default cache, with full or sliding attention")
        if cache.get_seq_length() != self._position:
            raise _UnsupportedError("the cache was filled or cropped outside this call")

    def _replay(self, history: DecodeHistory, start: int, tokens: torch.Tensor, cache: Any) -> Any:
        """Returns the decoder's saved output, or None if `history` has other tokens there."""
        if self._position > history.length:
            return None
        saved = history.read(start, self._position)
        if not torch.equal(next(saved)[..., 0], tokens):
            return None
        class_name, cache_field = history.output
        fields = {"last_hidden_state": next(saved), cache_field: cache}
        for layer, keys in enumerate(saved):
            cache.update(keys, next(saved), layer)
        return self._get_output_class(class_name)(**fields)

    def _record(
        self, history: DecodeHistory, tokens: torch.Tensor, cache: Any, output: Any
    ) -> None:
        class_name, count = type(output).__name__, tokens.shape[1]
        if self._get_output_class(class_name) is not type(output) or len(output) != 2:
            raise _UnsupportedError(
                "the decoder returns more than its last hidden state and the cache"
            )
        hidden = output.get("last_hidden_state")
        states = [state for layer in cache.layers for state in (layer.keys, layer.values)]
        if (
            hidden is None
            or hidden.shape[:2] != tokens.shape
            or hidden.stride() != (count * hidden.shape[2], hidden.shape[2], 1)
            or output[1] is not cache
            or cache.get_seq_length() != self._position
            or any(state is None or state.ndim != 4 for state in states)
        ):
            raise _UnsupportedError(
                "the decoder has an unusual layout of hidden states or of its cache"
            )
        history.output = class_name, list(output)[1]
        history.write(self._position - count, count, [tokens[..., None], hidden, *states])

    def _get_output_class(self, name: str) -> Any:
        return getattr(sys.modules[type(self.decoder).__module__], name, None)


def _require_repeatable(model: torch.nn.Module) -> None:
    """Requires that the decoder's output depend only on weights, settings and tokens."""
    for module in model.modules():
        hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
        if any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks):
            raise _UnsupportedError(f"a {type(module).__name__} has a forward hook")
        if module.training and (module is model or isinstance(module, torch.nn.Dropout)):
            raise _UnsupportedError("the model is in training mode: call model.eval()")
        if "dynamic" in str(getattr(module, "rope_type", "")):
            raise _UnsupportedError("dynamic RoPE scaling depends on earlier calls")


def _get_default_generator(device: torch.device) -> torch.Generator:
    if device.type not in ("cpu", "cuda"):
        raise _UnsupportedError(f"it runs on a {device.type} device")
    return (
        torch.cuda.default_generators[device.index]
        if device.type == "cuda"
        else torch.default_generator
    )


def _describe_platform(model: Any) -> list[object]:
    """Describes the other inputs that affect a result's bits or its device."""
    device = model.device
    return [
        str(torch.__version__),
        transformers.__version__,
        [parameter.device for parameter in model.parameters()],
        torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
    ]
