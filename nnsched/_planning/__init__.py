"""Where each operation runs, and how operations form steps: functions from values to values."""

from nnsched._planning.placement import Candidate, Placement, place
from nnsched._planning.steps import Cut, form_steps

__all__ = ["Candidate", "Cut", "Placement", "form_steps", "place"]
