"""How many threads jaxrt's own host work may use."""

import os


def thread_count() -> int:
    """The bound that `jaxrt.limit_threads` set, or else the number of cores that the process may run on."""
    if (bound := os.environ.get("PJRT_NPROC", "")).isdecimal():
        return max(int(bound), 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
