"""Schedules checkpoints, chooses their interval and manages the engine."""
