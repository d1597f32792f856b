"""Load tests: scenarios, arrivals, the runs, and their reports."""
