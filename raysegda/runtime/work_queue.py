"""The queue from which worker groups, known by number, take training tasks. It is a Ray actor."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from raysegda.runs.directory import RunDirectory

# Then rank 0 is told to ask again, so that the collective in which the others wait never times out.
WAIT_SECONDS = 2
# A task that loses its workers this often, each time soon after starting, is given up.
MAX_LOSSES, STEADY_SECONDS = 4, 600
NO_ROOM = "Waiting for the cluster to free or add a node for the workers. See `ray status`."
OUT_OF_MEMORY = (
    "A worker ran out of memory, and would again. Set train.recompute=true, lower data.crop or "
    "data.batch, or run fewer trials at once with sweep.concurrent."
)


@dataclass(frozen=True)
class TrainingTask:
    """Training a run up to a step, where it is saved and perhaps evaluated."""

    run: RunDirectory
    until: int | None = None
    evaluated: bool = False


@dataclass
class _Entry:
    task: TrainingTask
    # The step of each evaluation, then None or why it failed.
    events: asyncio.Queue[int | str | None] = field(default_factory=asyncio.Queue)
    proceed: asyncio.Event = field(default_factory=asyncio.Event)
    cancelled: bool = False
    step: int = 0
    taken: float = 0.0


class WorkQueue:
    def __init__(self, groups: int) -> None:
        self._present, self._needed = set(range(groups)), groups
        self._up: set[int] = set()  # The others may be waiting for nodes that never come.
        self._entries: dict[str, _Entry] = {}
        self._waiting: asyncio.Queue[_Entry | None] = asyncio.Queue()
        self._held: dict[int, _Entry] = {}
        self._losses: Counter[int] = Counter()
        self._news: list[str] = []
        self._broken: str | None = None
        self._closed = asyncio.Event()

    # For those who have tasks.

    async def advance(self, ticket: str, task: TrainingTask) -> int | str | None:
        """Queue the task, or let it go on from an evaluation. Returns its next event."""
        if self._broken:
            return self._broken
        if ticket not in self._entries:
            self._entries[ticket] = _Entry(task)
            self._waiting.put_nowait(self._entries[ticket])
        self._entries[ticket].proceed.set()
        if not isinstance(event := await self._entries[ticket].events.get(), int):
            del self._entries[ticket]
        return event

    async def cancel(self, run: RunDirectory) -> None:
        for entry in self._entries.values():
            if entry.task.run.path == run.path:
                entry.cancelled = True
                entry.proceed.set()

    async def need(self, groups: int) -> None:
        self._needed = min(self._needed, groups)
        for _ in range(len(self._up) - self._needed):
            self._waiting.put_nowait(None)

    async def start_up(self) -> str | None:
        """Waits until a group asks for a task. Returns why none ever will, if that is so."""
        while not (self._up or self._broken):
            await asyncio.sleep(0.1)
        return self._broken

    async def news(self) -> list[str]:
        news, self._news = self._news, []
        return news

    async def close(self) -> None:
        await self.need(0)
        self._closed.set()

    # For the workers.

    async def take(self, group: int) -> TrainingTask | Literal["wait", "leave"]:
        """A group that was restarted gets the task that it held."""
        self._up.add(group)
        if group not in self._held:
            self._losses[group] = 0
            if len(self._up) > self._needed:
                self._up.discard(group)
                return "leave"
            with suppress(TimeoutError):
                if entry := await asyncio.wait_for(self._waiting.get(), WAIT_SECONDS):
                    self._held[group] = entry
            if group not in self._held:
                return "wait"
        self._held[group].taken = time.monotonic()
        return self._held[group].task

    async def evaluated(self, group: int, step: int) -> bool | Literal["wait"]:
        """Whether to train on."""
        entry = self._held[group]
        if step > entry.step and not entry.cancelled:
            entry.step = step
            entry.proceed.clear()
            entry.events.put_nowait(step)
        with suppress(TimeoutError):
            await asyncio.wait_for(entry.proceed.wait(), WAIT_SECONDS)
        return not entry.cancelled if entry.proceed.is_set() else "wait"

    async def finish(self, group: int, error: str | None) -> None:
        if entry := self._held.pop(group, None):
            self._losses[group] = 0
            entry.events.put_nowait(error)

    async def tell(self, line: str) -> None:
        self._news.append(line)

    async def closed(self) -> None:
        await self._closed.wait()

    # For their trainers.

    async def may_restart(self, group: int, error: str | None) -> bool:
        """The group has lost its workers, or, with no error, has found no room for them."""
        if self._closed.is_set():
            return False
        self._up.discard(group)
        entry = self._held.get(group)
        if error is None:
            if entry:  # Another group may be idle.
                self._waiting.put_nowait(self._held.pop(group))
            self._news += [] if self._up else [NO_ROOM]
        elif entry and "running low on memory" in error:  # Ray's monitor has killed a worker.
            await self.finish(group, OUT_OF_MEMORY)
        else:
            steady = entry and time.monotonic() - entry.taken > STEADY_SECONDS
            self._losses[group] = 1 if steady else self._losses[group] + 1
            if self._losses[group] >= MAX_LOSSES:
                await self.finish(group, error)
            elif entry:
                self._news.append(f"{entry.task.run.path.name} lost its workers. Restarting them.")
        wanted = group in self._held or len(self._up) < self._needed
        return wanted and self._losses[group] < MAX_LOSSES

    async def ended(self, group: int, error: str) -> None:
        if self._closed.is_set():  # What was broken off has not failed.
            return
        await self.finish(group, error)
        self._up.discard(group)
        self._present.discard(group)
        if not self._present:
            self._broken = f"The workers cannot start: {error}"
            for entry in self._entries.values():
                entry.events.put_nowait(self._broken)
