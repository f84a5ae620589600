"""Statistics of the PTX and SASS rewriters over existing code. None needs a GPU."""
