"""What the runtime itself costs."""

# Seconds, as measured on the machine of docs/benchmarks.md. The `simulator` benchmark checks what they add up to.
SUBMIT, RESULT, LOOK = 0.00006, 0.00006, 0.00004  # of the event loop: for a request, its end, and any other event
TRIP = 0.0001  # to a worker and back
PAUSE = 0.0002  # that a job loses by one
WORKER_START, REPLICA_START = 0.1, 1.0  # of one core
NOISE = 0.06  # the standard deviation of the logarithm of a job's time
