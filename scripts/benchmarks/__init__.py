"""The speed targets, each a ratio of two things measured in turns in one run."""
