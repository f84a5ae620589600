"""A vLLM KV connector that keeps KV in Concordia's log. See docs/integrations.md."""

from concordia.integrations.vllm.connector import ConcordiaConnector

__all__ = ["ConcordiaConnector"]
