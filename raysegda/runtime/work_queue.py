"""The board from which crews of workers take their work. It lives in a Ray actor."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from raysegda.runs.directory import RunDirectory

WAIT_SECONDS = 2
# A leg that loses its workers this often, each time soon after starting, is given up.
MAX_LOSSES, STEADY_SECONDS = 4, 600


@dataclass(frozen=True)
class TrainingTask:
    """Training a run up to a step, where it is saved and perhaps evaluated."""

    run: RunDirectory
    until: int | None = None
    evaluated: bool = False


@dataclass
class _Entry:
    leg: TrainingTask
    outcome: asyncio.Future[str | None] = field(default_factory=asyncio.Future)
    taken: float = 0.0


Order = TrainingTask | Literal["wait", "leave"]


class WorkQueue:
    def __init__(self, crews: int) -> None:
        self._present, self._needed = set(range(crews)), crews
        self._up: set[int] = set()  # The others may be waiting for nodes that never come.
        self._waiting: asyncio.Queue[_Entry | None] = asyncio.Queue()
        self._held: dict[int, _Entry] = {}
        self._losses: Counter[int] = Counter()
        self._broken: str | None = None
        self._closed = asyncio.Event()

    async def run(self, leg: TrainingTask) -> str | None:
        """Returns once a crew is done with `leg`: with None, or with why it failed."""
        if self._broken:
            return self._broken
        self._waiting.put_nowait(entry := _Entry(leg))
        return await entry.outcome

    async def take(self, crew: int) -> Order:
        """A crew that was started again gets the leg that it held."""
        self._up.add(crew)
        if crew not in self._held:
            self._losses[crew] = 0
            if len(self._up) > self._needed:
                self._up.discard(crew)
                self._present.discard(crew)
                return "leave"
            with suppress(TimeoutError):
                if entry := await asyncio.wait_for(self._waiting.get(), WAIT_SECONDS):
                    self._held[crew] = entry
            if crew not in self._held:
                return "wait"
        self._held[crew].taken = time.monotonic()
        return self._held[crew].leg

    async def finish(self, crew: int, error: str | None) -> None:
        if entry := self._held.pop(crew, None):
            self._losses[crew] = 0
            entry.outcome.set_result(error)

    async def lost(self, crew: int, error: str, final: bool) -> bool:
        """The crew's workers are gone. Returns whether to start new ones."""
        self._up.discard(crew)
        entry = self._held.get(crew)
        steady = entry and time.monotonic() - entry.taken > STEADY_SECONDS
        self._losses[crew] = 1 if steady else self._losses[crew] + 1
        if entry and (final or self._losses[crew] >= MAX_LOSSES):
            await self.finish(crew, error)
        elif self._losses[crew] >= MAX_LOSSES:
            self._present.discard(crew)
            if not self._present:
                self._broken = f"The workers cannot start: {error}"
                while not self._waiting.empty():
                    if waiting := self._waiting.get_nowait():
                        waiting.outcome.set_result(self._broken)
        return crew in self._present

    async def need(self, crews: int) -> None:
        """Idle crews beyond this number leave, and give their resources back."""
        self._needed = min(self._needed, crews)
        for _ in range(len(self._up) - self._needed):
            self._waiting.put_nowait(None)

    async def close(self) -> None:
        await self.need(0)
        self._closed.set()

    async def closed(self) -> None:
        await self._closed.wait()
