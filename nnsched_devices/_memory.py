"""How much of a card's own memory models may take."""

from nnsched import driver


def checked_memory(memory: object, *, is_cpu: bool) -> int | None:
    """The option of that name."""
    if memory is None:
        return None
    if type(memory) is not int or not 0 < memory < 1 << 63:
        raise driver.InvalidRequestError(f"option memory is {memory!r}; expected a positive number of bytes")
    if is_cpu:
        raise driver.InvalidRequestError("option memory is for a device with its own; for the CPU, use model_memory")
    return memory


def part_for_models(total: int | None) -> int | None:
    """The rest is for what is not counted: each worker's context, the working memory of jobs, and the display."""
    return total * 3 // 4 if total else None
