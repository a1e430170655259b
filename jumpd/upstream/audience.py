"""The callers who wait for one login. One of them answers its prompts for all."""

from jumpd.net.clock import Clock
from jumpd.net.tasks import first
from jumpd.upstream.caller import Caller


class Audience:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.callers: list[Caller] = []
        # The login under way has involved a person, so no fallback should start a second prompt.
        self.prompting = False

    @property
    def insists(self) -> bool:
        return any(caller.insists for caller in self.callers)

    @property
    def attended(self) -> bool:
        return any(caller.ask for caller in self.callers)

    async def ask(self, prompt: str, echo: bool) -> str | None:
        """If the one who is asked leaves, the next is asked."""
        asked: list[Caller] = []
        while caller := next((one for one in self.callers if one.ask and one not in asked), None):
            self.prompting = True
            asked.append(caller)
            if (answer := await self._ask_while_waiting(caller, prompt, echo)) is not None:
                return answer
        return None

    async def _ask_while_waiting(self, caller: Caller, prompt: str, echo: bool) -> str | None:
        """A caller who gets through by another way needs the terminal back."""
        assert caller.ask is not None
        return await first(caller.ask(prompt, echo), self._clock.until(lambda: caller not in self.callers))

    def tell(self, text: str) -> None:
        self.prompting = True
        if caller := next((one for one in self.callers if one.ask), None):
            caller.notify(text)
