"""Who runs next: a synchronous state machine. Events and the time go in, and commands come out.

Start with events.py, which is the whole interface, and scheduler.py, which routes each event.

The work (plan.py, state.py, flows.py, job.py):

- A *variant* is one way to run a step: on one device, at one *width*, or number of threads. A step's *first* variant is
  the one that was compiled.
- A *tenant* is one program's use of one model, and a *route* is one tenant's use of one plan.
- An execution's *urgency* is its priority and its deadline. One that waits for another is that one's *consumer*, and
  the other is its *producer*.
- A *flow* is a queue of ready steps that are alike. Its first step is its *head*. It has a *claim* on each device that
  could run that head.
- A *job* runs one step in one worker, for the executions that are its *members*.
- An *errand* is a child's work that is no job, such as parsing or loading.

The resources (budget.py, promises.py, accounts.py, workers.py):

- A *budget* is a number of cores that jobs compete for. Claims and paused jobs wait for it in *lines*, by *rank*.
- A *promise* is time that a budget has set aside for work that is not running. *Slack* is the time that a request has,
  less what it and the work before it need.
- An *account* has the time that a tenant has had at one priority. A *level* is all the accounts of one priority.

The modules that decide:

    executions.py     the life of an execution, from its arrival to its end
    lending.py        a producer runs as urgently as its most urgent consumer
    refusals.py       whether a new execution is refused
    admission.py      when a step would end on each device, and which of them is promised it
    estimates.py      how long a step takes
    assignment.py     which step starts next, and which jobs are paused for it
    choice.py         the width and the worker for a step whose turn has come
    widths.py         how many threads are worth having
    back_pressure.py  how many executions of a split model may be under way
    batching.py       which steps share a job; lengths.py, if they have to be padded
    lookahead.py      the next job, which a busy worker holds ready
    spreading.py      when an idle device takes a step, and when to ask for a replica
    starvation.py     the least share that all work gets
    pauses.py         which processes are stopped
    eviction.py       which models are unloaded; `_dispatch` calls this one directly

books.py records what those decide, and alarms.py has the deadlines. misses.py words the error for a missed one, and
blame.py finds who caused it. tuning.py has the constants.

An event costs a few heap operations, however many jobs run or wait. Three things grow faster. Once a slice, while
anything waits, every active account is brought up to date. When no core is free, admission goes over the running jobs.
And a change of urgency is passed along a chain for as far as it changes any.

Python calls are most of that cost, so a test bounds their number. That is why callers often test a field before
calling, and read `heap.entries[0]` in place of `heap.first()`. A `dict[X, None]` is a set that has an order, which
keeps the scheduler repeatable.
"""
