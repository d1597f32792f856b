"""What scripts/demo runs: `load` sizes four streams for the machine, and `contest` has each contender serve them."""
