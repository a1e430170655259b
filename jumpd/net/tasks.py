"""Owners for tasks, and the two ways in which jumpd races them."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Work = Coroutine[Any, Any, T]


class Tasks:
    """Tasks that end with their owner. Unlike in a TaskGroup, one that fails spares the others."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], None] = {}

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Work[T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self._running[task] = None
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: "asyncio.Task[Any]") -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            task.get_loop().call_exception_handler({"message": "a task failed", "exception": error})

    async def wait(self, timeout: float) -> None:
        if self._running:
            await asyncio.wait(list(self._running), timeout=timeout)

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await self.wait(2.0)


def _dismiss(task: "asyncio.Task[T]", discard: Callable[[T], None] | None) -> None:
    """Cancel a task that lost. If it has a result all the same, that must not leak."""

    def tidy(_: object) -> None:
        if not task.cancelled() and not task.exception() and discard:
            discard(task.result())

    task.cancel()
    task.add_done_callback(tidy)


async def in_own_thread(work: Callable[[], T]) -> T:
    """For a call that may never return. In the loop's pool it would hold up others, and our exit."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    result.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


async def claim(result: "asyncio.Future[T]", discard: Callable[[T], None]) -> T:
    """Await a result that must not leak, even if we are cancelled just as it arrives."""
    try:
        return await result
    except asyncio.CancelledError:
        if result.done() and not result.cancelled() and not result.exception():
            discard(result.result())
        raise


async def first(*works: Work[T], discard: Callable[[T], None] | None = None) -> T:
    """The outcome of whichever ends first, the earlier listed in a tie."""
    tasks = [asyncio.create_task(work) for work in works]
    winner = None
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winner = next(task for task in tasks if task.done())
        return winner.result()
    finally:
        for task in tasks:
            if task is not winner:
                _dismiss(task, discard)


async def staggered(
    starts: Sequence[Callable[[], Work[T]]],
    delay: float,
    *,
    discard: Callable[[T], None],
    hold: Callable[[], bool] = lambda: False,
) -> T:
    """The first success, starting each when the one before has failed or has had `delay`.

    While `hold` is true, only a failure starts the next. If all fail, their errors come in order,
    in an ExceptionGroup.
    """
    tasks: list[asyncio.Task[T]] = []
    winner = None
    try:
        failed = True
        while True:
            if len(tasks) < len(starts) and (failed or not hold()):
                tasks.append(asyncio.create_task(starts[len(tasks)]()))
            running = [task for task in tasks if not task.done()]
            if not running:
                errors = [error for task in tasks if isinstance(error := task.exception(), Exception)]
                raise ExceptionGroup("every choice failed", errors)
            timeout = delay if len(tasks) < len(starts) else None
            done, _ = await asyncio.wait(running, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            failed = bool(done)
            if winner := next((task for task in tasks if task.done() and not task.exception()), None):
                return winner.result()
    finally:
        for task in tasks:
            if task is not winner:
                _dismiss(task, discard)
