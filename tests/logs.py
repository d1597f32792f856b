import asyncio


class Log:
    """A logger whose events can be awaited."""

    def __init__(self):
        self.events, self._grown = [], asyncio.Event()

    def warning(self, event, **fields):
        self.events.append((event, fields))
        self._grown.set()

    info = warning

    def of(self, event, **fields):
        return [each for name, each in self.events if name == event and fields.items() <= each.items()]

    async def until(self, event, count=1, **fields):
        while len(found := self.of(event, **fields)) < count:
            self._grown.clear()
            await self._grown.wait()
        return found[count - 1]
