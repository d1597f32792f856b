"""Where each operation runs, how operations form steps, and what a plan costs: functions from values to values."""
