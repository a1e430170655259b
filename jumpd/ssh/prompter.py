"""The callers who wait for one login. One of them answers its prompts for all."""

import asyncio
import contextlib
from collections.abc import Iterator

from jumpd.net.tasks import first
from jumpd.ssh.context import DialContext


class Prompter:
    def __init__(self, *, batch_mode: bool = False) -> None:
        self._batch_mode = batch_mode
        # Each waiting caller, by the event that is set when it leaves.
        self._waiting: dict[asyncio.Event, DialContext] = {}
        # The login under way has involved a person, so no fallback should start a second prompt.
        self.prompting = False

    @contextlib.contextmanager
    def waiting(self, context: DialContext) -> Iterator[None]:
        left = asyncio.Event()
        self._waiting[left] = context
        try:
            yield
        finally:
            del self._waiting[left]
            left.set()

    @property
    def callers(self) -> list[DialContext]:
        return list(self._waiting.values())

    @property
    def force(self) -> bool:
        return any(context.force for context in self._waiting.values())

    @property
    def has_person(self) -> bool:
        return any(context.ask for context in self._waiting.values())

    @property
    def attended(self) -> bool:
        """This hop may ask. Under its BatchMode, only `jumpd login` is asked."""
        return self.has_person and (self.force or not self._batch_mode)

    @property
    def confirms(self) -> bool:
        return any(context.confirms for context in self._waiting.values())

    async def ask(self, prompt: str, echo: bool) -> str | None:
        """If the one who is asked leaves, it gets its terminal back and the next is asked."""

        async def leaving(left: asyncio.Event) -> None:
            await left.wait()

        asked = set()
        while left := next((one for one, its in self._waiting.items() if its.ask and one not in asked), None):
            self.prompting, ask = True, self._waiting[left].ask
            asked.add(left)
            if ask and (answer := await first(ask(prompt, echo), leaving(left))) is not None:
                return answer
        return None

    def tell(self, text: str) -> None:
        self.prompting = True
        if context := next((one for one in self._waiting.values() if one.ask), None):
            context.notify(text)
