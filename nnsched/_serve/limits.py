"""What a server's owner allows each program.

Other bounds on what a program can take are fixed. Past one it gets `ResourceExhaustedError`, unless noted.

- Connections: 32 for a process and 256 for a user (`ClosedError`). One that has not greeted in 5 s is closed.
- Descriptors and mappings: 1,024 pools, of 1 TiB in all; 4,096 files of models; 200 external files for one model
  (`InvalidModelError`).
- Shared memory: its inputs, its small unread results, its device buffers and a compile's samples
  (`InvalidRequestError`) may each take as much as `memory`. Device buffers beyond that lie in shared memory.
- Results and states: one for each kB of `memory`, but at least 65,536 and at most 1,048,576. Each takes about 1 kB
  beyond its values; a request under way takes a few kB, and up to 4 kB for each input.
- Unsent messages: with 4 MiB unread it gets no more log events or trace, and with 5 MiB nothing is read from it.
  Answers to its questions have 5 MiB of their own.
- Messages: 2 MiB, and 8 kB more for each input of its widest model; a larger one ends the connection. Those that are
  slow to decode get 0.5% of the event loop's time. A flood is read a few requests at a time, in turn with other
  programs.
- `stats()`, `devices` and `status`: one at a time; those that take over 1 ms get 5% of the time. Whoever asks for the
  status more often than that allows gets the last answer again.
- Compiles: as many at once as there are cores, from 2 to 4; 16 plans for fallbacks; 4 transfers of device buffers.
  None waits for another program's, unless it is to share that model.
- Workers: 64 on each CPU device, 4 on a GPU, 2 on other hardware. A shared model's workers count for none of its
  programs. Waits between restarts, and a device being `offline`, are each program's own.
- The cache: one entry takes at most half. A program can push out another's entries, but open models keep their files.
- The server's log takes 1,000 lines of one event at once, then 10 a second. Names and labels have 1,024 characters.

So the server grows by at most about twice `memory` for each program, and 100 MB. Two things have no bound for each
program: the memory that a model takes to compile and run, and the pause of the event loop when a model with a full
queue is closed (about 0.3 s), which only `requests` limits.
"""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """`memory` is the bytes of its results and states, and `requests` counts those that have not ended.

    `files` counts those that the server holds for its models, and for its compiles that are under way.
    Unless it `may_run_code`, it can open no function, and no model whose format runs code.
    """

    memory: int
    models: int = 1024
    requests: int = 16384
    files: int = 4096
    may_run_code: bool = False
