"""Where each operation runs, and how operations form steps: functions from values to values."""

from nnsched._planning.placement import Candidate, Placement, place
from nnsched._planning.steps import Cut, form_steps
from nnsched._planning.threads import count_threads

__all__ = ["Candidate", "Cut", "Placement", "count_threads", "form_steps", "place"]
