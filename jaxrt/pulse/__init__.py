"""Makes a graph stream: a model for whole sequences becomes a step with state."""

from jaxrt.pulse.contract import POSITION, Ending, Pulsed, Schedule, Timing
from jaxrt.pulse.convert import pulse

__all__ = ["POSITION", "Ending", "Pulsed", "Schedule", "Timing", "pulse"]
