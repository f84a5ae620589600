"""The part of step retry that is the same for every serving engine."""
