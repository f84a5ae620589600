"""Checks that import SGLang. `make test-sglang` runs them in `.venv/sglang`."""
