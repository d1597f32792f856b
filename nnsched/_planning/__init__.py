"""Where each operation runs, how operations form steps, and what a plan costs: functions from values to values."""

from nnsched._planning.placement import DECLARED, MEASURED, Candidate, Placement, place
from nnsched._planning.steps import Cut, form_steps
from nnsched._planning.threads import count_threads

__all__ = ["DECLARED", "MEASURED", "Candidate", "Cut", "Placement", "count_threads", "form_steps", "place"]
