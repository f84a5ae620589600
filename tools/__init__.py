"""Benchmarks, fuzzers and surveys for the repository. They are not installed."""
