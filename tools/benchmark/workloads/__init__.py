"""Programs that both the benchmarks and tests/gpu run. A wrong result raises AssertionError."""
