"""The public classes: a thin shell that joins the scheduler, the memory and the workers to an event loop."""
