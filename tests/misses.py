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
