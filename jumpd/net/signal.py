"""Tells whoever has subscribed that something has changed."""

from collections.abc import Callable


class Signal:
    __slots__ = ("_subscribers",)

    def __init__(self) -> None:
        self._subscribers: dict[Callable[[], object], None] = {}

    def subscribe(self, callback: Callable[[], object]) -> None:
        self._subscribers[callback] = None

    def unsubscribe(self, callback: Callable[[], object]) -> None:
        self._subscribers.pop(callback, None)

    def fire(self) -> None:
        for callback in list(self._subscribers):
            if callback in self._subscribers:
                callback()
