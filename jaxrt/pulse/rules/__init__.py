"""The rules, with a file for each family of operations. Start with `framewise.py`."""

# ruff: noqa: F401, I001 (importing a file registers its rules)
from jaxrt.pulse.rules import attention, edges, framewise, gather, layout, lengths
from jaxrt.pulse.rules import loops, recurrence, relative, scatter, slices, windows
