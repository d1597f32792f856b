"""Starts, pauses, watches and replaces child processes.

From the bottom up:

- A `Process` is any child: its channels, its pidfd and its pulse. The `Spawner` forks them, starting from the root.
- A `Worker` is a process that runs steps. A `Lane` is the place that a worker and its replacements have in a device.
- `DeviceWorkers` has one device's lanes, and decides which models share one.
- A `StepSet` is all the steps that one plan has on one device. It has a `WorkerGroup` for each width, which keeps those
  steps loaded in some lanes, and tells the scheduler which workers have them.

Slow timers are counts of calls to `tidy`, which comes once a second.
"""
