"""Generation and LoRA training that resume after a crash. See docs/integrations.md."""

from concordia.integrations.huggingface.generation import resumable
from concordia.integrations.huggingface.training import resumable_steps
from concordia.integrations.huggingface.training_resume import DifferentRun

__all__ = ["DifferentRun", "resumable", "resumable_steps"]
