"""The life of a request: performs the scheduler's commands, steers control flow, and falls back.

The scheduler only decides. This package is the shell around it, which reads the clock and talks to workers.

- `Pump` (pump.py) feeds the scheduler one event at a time, and hands each command to whoever performs it.
- `Dispatcher` (dispatcher.py) performs the commands about executions, and `RunningJobs` (running.py) those about jobs
  and processes.
- `Execution` and `Job` extend the scheduler's own classes with values and memory. So events and commands carry those
  very objects, and nothing has to be looked up by number.
- `OpenModel` (model.py) has a model's plans, each a `PreparedPlan`: its usual one, its fallbacks and its replicas.
- `Residency` (residency.py) decides which models are loaded, and each model's `Loader` carries that out.

A task can be cancelled until the moment that it resumes. So a success that would move a state is only *offered*, and
the caller then accepts or refuses it: see stream.py.
"""
