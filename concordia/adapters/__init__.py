"""Step-retry adapters, which run inside a serving engine's own Python environment.

concordia-run puts this directory on the command's PYTHONPATH, where the engine finds an adapter by
its entry point. So an adapter imports only the standard library, the engine's own packages and
`concordia_retry`, which is a top-level package there.
"""
