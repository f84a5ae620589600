"""Kill this while it answers, run it again, and it finishes the same answer.

    python examples/resume_generate.py "Tell me about the Moon."

Under `concordia-run --restart 3 --`, it restarts automatically.
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from concordia.integrations.huggingface import resumable

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
model = AutoModelForCausalLM.from_pretrained(MODEL_NAME)
model = resumable(model, "~/.cache/concordia/example", seeded=False)

question = {"role": "user", "content": " ".join(sys.argv[1:]) or "Tell me about the Moon."}
prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**prompt, max_new_tokens=300, do_sample=True, streamer=streamer)
