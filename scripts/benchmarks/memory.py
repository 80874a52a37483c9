"""How much memory this process holds, as Linux counts it."""

import gc
import re
from collections.abc import Callable
from pathlib import Path

# Growth that still counts as flat: the allocator takes memory from the system in steps of this order.
FLAT = 2e6


def resident() -> int:
    gc.collect()
    return _status("VmRSS")


def peak() -> int:
    return _status("VmHWM")


def peak_growth(call: Callable[[], object]) -> int:
    """The most that resident memory rises above its present level during a call."""
    before = resident()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    call()
    return peak() - before


def growth_over(call: Callable[[], object], count: int) -> int:
    """How much resident memory rises over `count` calls, once the first thousand have warmed it up."""
    for _ in range(1000):
        call()
    before = resident()
    for _ in range(count):
        call()
    return resident() - before


def arrays() -> int:
    """The bytes of all live JAX arrays, counting a shared buffer once."""
    import jax

    gc.collect()
    return sum({array.unsafe_buffer_pointer(): array.nbytes for array in jax.live_arrays()}.values())


def _status(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
