"""What a server's owner allows each program."""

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
