"""Child processes: starting and watching them, the channel to them, and what runs inside them."""
