import pytest

from nnsched import DeadlineMissedError


async def miss_of(request, seconds=0.1):
    """The error of `request(seconds)`, once it has been let in.

    On a busy machine a short time can pass before the scheduler hears of the request, which it then refuses.
    """
    for doublings in range(6):
        with pytest.raises(DeadlineMissedError) as caught:
            await request(seconds * 2**doublings)
        if caught.value.phase != "refused":
            break
    return caught.value


async def verdict_on(request):
    """The error of `request()`, once the scheduler has heard of it before its deadline. It may be a refusal."""
    for _ in range(20):
        with pytest.raises(DeadlineMissedError) as caught:
            await request()
        if "had passed already" not in str(caught.value):
            break
    return caught.value
