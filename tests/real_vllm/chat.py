"""vLLM's chat completion handler, and a tokenizer that decodes the model's reply as a tool call."""

import inspect
import json
import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast
from vllm.tokenizers.hf import get_cached_tokenizer

from .model import VOCABULARY_SIZE, generate_tokens

TOOL_NAME = "write_text"
_PROMPT_TOKEN = 2
_REPLY = generate_tokens([_PROMPT_TOKEN], 80, (None,), False)
_TOKEN_TEXTS = {each: f"[{each}]" for each in range(VOCABULARY_SIZE)} | {
    _REPLY[0]: "<tool_call>",
    _REPLY[1]: f'{{"name": "{TOOL_NAME}", "arguments": {{"text": "',
    _REPLY[-3]: '"}}',
    _REPLY[-2]: "</tool_call>",
}
ARGUMENTS = json.dumps({"text": "".join(f"[{each}]" for each in _REPLY[2:-3])})


def create_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({text: each for each, text in _TOKEN_TEXTS.items()}))
    tokenizer.decoder = decoders.Fuse()
    template = _TOKEN_TEXTS[_PROMPT_TOKEN]
    return get_cached_tokenizer(
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)
    )


def _mock_unused_modules():
    """vLLM 0.36's handler imports these, but a streamed request without a grammar uses neither."""
    for package, submodules in {
        "xgrammar": ["structural_tag", "openai_tool_call_schema"],
        "meteorjson": [],
    }.items():
        if package not in sys.modules and not find_spec(package):
            for name in package, *(f"{package}.{each}" for each in submodules):
                sys.modules[name] = MagicMock()


def _construct(cls, **arguments):
    """Passes only the `arguments` that this release's `cls` takes."""
    names = inspect.signature(cls).parameters
    return cls(**{name: value for name, value in arguments.items() if name in names})


async def stream_tool_call(llm):
    """Yields the choice of each server-sent event. `llm` must have `create_tokenizer`'s result."""
    _mock_unused_modules()
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
    from vllm.entrypoints.openai.models.serving import BaseModelPath, OpenAIServingModels
    from vllm.renderers.online_renderer import OnlineRenderer

    options = {
        "request_logger": None,
        "chat_template": None,
        "chat_template_content_format": "string",
        "enable_auto_tools": True,
        "tool_parser": "hermes",
    }
    handler = _construct(
        OpenAIServingChat,
        engine_client=llm,
        models=OpenAIServingModels(llm, [BaseModelPath("model", llm.model_config.model)]),
        response_role="assistant",
        online_renderer=_construct(
            OnlineRenderer, model_config=llm.model_config, renderer=llm.renderer, **options
        ),
        **options,
    )
    request = ChatCompletionRequest(
        model="model",
        messages=[{"role": "user", "content": "Call the tool."}],
        tools=[{"type": "function", "function": {"name": TOOL_NAME}}],
        stop_token_ids=_REPLY[-1:],
        stream=True,
    )
    async for event in await handler.create_chat_completion(request):
        if (data := event.removeprefix("data: ").strip()) != "[DONE]":
            assert "choices" in json.loads(data), data
            yield json.loads(data)["choices"][0]
