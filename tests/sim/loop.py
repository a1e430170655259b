"""Virtual time: an event loop for the client's machine, which can sleep, and a queue for all the rest."""

import asyncio
import heapq
import itertools
import math
from collections import deque


class Loop(asyncio.AbstractEventLoop):
    def __init__(self):
        self.real = 1000.0
        self.asleep = False
        self.errors = []
        self._slept = 0.0
        self._ready, self._timers, self._events = deque(), [], []
        self._order = itertools.count()

    # For the simulated world, whose time goes on while the client sleeps.

    def later(self, delay, callback, *args):
        heapq.heappush(self._events, (self.real + delay, next(self._order), callback, args))

    def run_until(self, done, limit):
        """Returns whether `done()` came true before the real time `limit`."""
        ready, timers, events = self._ready, self._timers, self._events
        asyncio._set_running_loop(self)
        try:
            while True:
                while ready and not self.asleep:
                    if not (handle := ready.popleft()).cancelled():
                        handle._run()
                if done():
                    return True
                while timers and timers[0][2].cancelled():
                    heapq.heappop(timers)
                timer = timers[0][0] + self._slept if timers and not self.asleep else math.inf
                event = events[0][0] if events else math.inf
                when = max(self.real, min(timer, event, limit))
                self._slept += when - self.real if self.asleep else 0.0
                self.real = when
                if event <= when:
                    _, _, callback, args = heapq.heappop(events)
                    callback(*args)
                elif timer <= when:
                    ready.append(heapq.heappop(timers)[2])
                else:
                    return False
        finally:
            asyncio._set_running_loop(None)

    @property
    def timers(self):
        return [handle for _, _, handle in self._timers if not handle.cancelled()]

    # For asyncio.

    def time(self):
        return self.real - self._slept

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._timers, (when, next(self._order), handle))
        return handle

    def _timer_handle_cancelled(self, handle):
        pass

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, work, **options):
        return asyncio.Task(work, loop=self, **options)

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        self.errors.append(context)
