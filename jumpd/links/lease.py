"""A claim on a link. It keeps the link open, and its holder is told when the link is dead to it."""

import asyncio
from collections.abc import Callable
from types import TracebackType
from typing import Generic, TypeVar

from jumpd.core.causes import Failure

L = TypeVar("L")


class Lease(Generic[L]):
    """Within `async with`, the link's death raises its failure. Leaving the block gives the lease up."""

    def __init__(self, link: L, release: Callable[["Lease[L]"], None]) -> None:
        self.link, self._release = link, release
        self.on_dead: Callable[[Failure], None] | None = None
        # Called when the link has become late or suspect, or has recovered.
        self.on_news: Callable[[], None] | None = None
        # Its holder made or shared a dial while it waited for this lease.
        self.dialled = False
        self._failure: Failure | None = None

    def release(self) -> None:
        self.on_dead = self.on_news = None
        self._release(self)

    def revoke(self, failure: Failure) -> None:
        if self._failure is None:
            self._failure = failure
            if self.on_dead:
                self.on_dead(failure)

    async def __aenter__(self) -> L:
        if self._failure:
            self.release()
            raise self._failure
        self._scope = await asyncio.timeout(None).__aenter__()
        self.on_dead = lambda _: self._scope.reschedule(0)
        return self.link

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.release()
        try:
            await self._scope.__aexit__(kind, error, trace)
        except TimeoutError:
            assert self._failure is not None
            raise self._failure from None
