"""Step retry across the worker processes of the `mp` executor.

A fault in one rank makes the shim recover all of them, and drop their steps' work. The engine core
alone decides when they resume or save a baseline, so that their collectives always match.
"""
