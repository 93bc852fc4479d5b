"""What the plan assumes when it predicts a run's time and cost."""

from pydantic import PositiveFloat

from hybridrl.core.config.section import Location, Section


class PlanSettings(Section):
    price: PositiveFloat | None = None
    """Of one device for an hour, in any currency."""
    response_tokens: PositiveFloat | None = None
    """The mean length of a response. By default it is guessed from the limit."""
    lengths_from: Location | None = None
    """An earlier run's folder, whose latest steps give the lengths."""
