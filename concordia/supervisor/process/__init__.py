"""One protected process: its messages, its recovery state and operator commands."""
