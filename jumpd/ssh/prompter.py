"""The callers who wait for one login. One of them answers its prompts for all."""

from jumpd.net.clock import Clock
from jumpd.net.tasks import first
from jumpd.ssh.context import DialContext


class Prompter:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.callers: list[DialContext] = []
        # The login under way has involved a person, so no fallback should start a second prompt.
        self.prompting = False

    @property
    def force(self) -> bool:
        return any(context.force for context in self.callers)

    @property
    def attended(self) -> bool:
        return any(context.ask for context in self.callers)

    async def ask(self, prompt: str, echo: bool) -> str | None:
        """If the one who is asked leaves, the next is asked."""
        asked: list[DialContext] = []
        while context := next((one for one in self.callers if one.ask and one not in asked), None):
            self.prompting = True
            asked.append(context)
            if (answer := await self._ask_while_waiting(context, prompt, echo)) is not None:
                return answer
        return None

    async def _ask_while_waiting(self, context: DialContext, prompt: str, echo: bool) -> str | None:
        """A caller who gets through by another way needs the terminal back."""
        assert context.ask is not None
        return await first(context.ask(prompt, echo), self._clock.until(lambda: context not in self.callers))

    def tell(self, text: str) -> None:
        self.prompting = True
        if context := next((one for one in self.callers if one.ask), None):
            context.notify(text)
