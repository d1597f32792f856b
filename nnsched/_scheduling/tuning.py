"""All the numbers that the policy was tuned with. Times are in seconds. scripts/simulate shows what a change does."""

# The grain of sharing: how often waiting work is looked at again, and the longest turn that starved work gets. A pause
# costs about a hundredth of this, and a camera's frame is longer.
SLICE = 0.02

# How far back averages reach, and how long work goes without cores before it counts as starved. It spans dozens of
# frames, and is still short enough to follow a change of load.
LATELY = 1.0

# After a request with a deadline, more are expected for so long. Nobody can take back a job that cannot be paused.
REMEMBERED = 10.0

# What may be spent without being missed: of a request's slack, of a device's time, or of a job's speed for half its
# threads. The rest is left for what cannot be foreseen.
SMALL_PART = 1 / 8

# The part of the time from which a thing counts as usual. On two cores, a job that keeps to one core for another's sake
# breaks even when that other is there for about this much of the time.
OFTEN = 0.4

# The load from which a device counts as busy: it is then no longer often idle.
BUSY = 1 - OFTEN

# The gain for which a job leaves its device. Less than this is within the noise of a few runs.
GAIN_TO_MOVE = 1.3

# A job gets enough threads to fit this many times into its time, since it may also have to queue. No run is expected to
# take longer than this many times the median.
ROOM = 1.5

# A worker's first job may take this many times as long as the rest, since all its working memory is new. An image model
# with large activations comes close to that.
FIRST_RUN = 2

# The price of a busy device grows by e to this power for each whole of load. So a request takes a device that is eight
# times slower once the fast one is a quarter more loaded.
PRICE_STEEPNESS = 8

# What a job costs the event loop and its worker, besides its own time. More workers gain nothing once they outrun that.
ROUND_TRIP = 0.00025

# How long an aborted job may run on. A new worker takes about as long to start and prepare.
GRACE = 1.0

# The runs that an estimate rests on: enough for a percentile, and few enough to follow a machine that slows down.
SAMPLES = 16

# The executions that one event ends or releases of its own accord, which takes the loop about a millisecond. The rest
# wait for its next turn, so that other programs are served in between.
ENDS_IN_A_TURN = 16
