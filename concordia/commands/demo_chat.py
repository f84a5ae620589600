"""The program that `concordia demo` kills: a chat model that answers one question.

It reports on stdout in JSON lines. `computed` counts the positions that entered the model's layers.
"""

import hashlib
import json
import os
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer
from transformers.utils.logging import disable_progress_bar

from concordia.integrations.huggingface import resumable

QUESTION = "Why should a long computation save checkpoints? Answer in three sentences."
NEW_TOKENS = 96


class Reporter(TextStreamer):  # type: ignore[misc]
    computed = 0

    def count_positions(self, module: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        if module is self.embedding:
            self.computed += arguments[0].numel()

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if not stream_end or text:
            print(json.dumps({"pid": os.getpid(), "text": text, "computed": self.computed}))


def main(name: str, protected: bool) -> None:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        disable_progress_bar()
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
        )
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {name!r} as a chat model: {error}")
    if protected:
        resumable(model)

    reporter = Reporter(tokenizer, skip_prompt=True, skip_special_tokens=True)
    reporter.embedding = model.get_input_embeddings()
    torch.nn.modules.module.register_module_forward_pre_hook(reporter.count_positions)
    print(json.dumps({"question": QUESTION, "prompt": prompt["input_ids"].numel()}))
    torch.manual_seed(0)
    output = model.generate(
        **prompt,
        max_new_tokens=NEW_TOKENS,
        do_sample=True,
        temperature=0.5,
        streamer=reporter,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logits = hashlib.sha256(torch.cat(output.logits).numpy().tobytes()).hexdigest()
    print(
        json.dumps({"logits": logits, "tokens": len(output.logits), "computed": reporter.computed})
    )


if __name__ == "__main__":
    main(sys.argv[1], "--protected" in sys.argv[2:])
