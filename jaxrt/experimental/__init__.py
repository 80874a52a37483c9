"""Names that are not yet promised to stay."""

from jaxrt.pulse.rules.windows import sliding
from jaxrt.pulse.signal import Signal
from jaxrt.pulse.site import Site, pulse_rule

__all__ = ["Signal", "Site", "pulse_rule", "sliding"]
