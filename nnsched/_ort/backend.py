"""On what terms sessions run."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from nnsched._api.blocking import BlockingRuntime


@dataclasses.dataclass(frozen=True, eq=False)
class Setting:
    """`timeout` is for each run."""

    runtime: BlockingRuntime | None = None
    compile_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    timeout: float | None = None


in_force: list[Setting] = []  # the last holds, for the whole process
