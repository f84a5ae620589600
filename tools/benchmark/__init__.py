"""One module for each suite. Its docstring is the method, and `measure(harness)` yields figures.

A missed goal is a field of a figure. A wrong result raises.
"""
