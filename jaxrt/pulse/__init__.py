"""Makes a graph stream: a model for whole sequences becomes a step with state.

The pass is `jaxrt.pulse.convert.pulse`. It is imported only when it is to run.
"""

from jaxrt.pulse.contract import POSITION, Ending, Pulsed, Schedule, Timing

__all__ = ["POSITION", "Ending", "Pulsed", "Schedule", "Timing"]
