"""Source fragments and settings that several tests send to programs/console.py."""

from tests.programs.script import IMAGE

ILLEGAL_ADDRESS = {"error": 700}  # the console's result after an unrecovered fault
NO_CHECKPOINTS = {"CONCORDIA_INTERVAL": "1h", "CONCORDIA_STRICT_OVERHEAD": "true"}
MIX = "cuda.launch('mix', a, b, 1000, 7)"
SETUP = f"cuda.start(); a, b = buffer(1000), buffer(1 << 20, 5); {MIX}"
HASH_BUFFERS = "contents(a, 1000), contents(b, 1 << 20)"
MIX_AND_HASH = f"{MIX}; {HASH_BUFFERS}"
OPEN_GAP = "cuda.cuMemsetD8Async(cuda.new('cuMemHostAlloc', 64, 0), 1, 64, 0)"
# These need fakes/frozen_clock to be preloaded.
FREEZE_CLOCK, UNFREEZE_CLOCK = (f"ctypes.CDLL(None).set_clock_frozen({each})" for each in (1, 0))


def create_ptx(kernel="work"):
    return IMAGE + f".visible .entry {kernel}() {{ ret; }}\n".encode()
