"""The work queue, the sharing of nodes and the log, none of which needs a cluster."""

import asyncio
import io
import math
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

from raysegda.cli.display import live_table
from raysegda.config.schema import TrainSettings
from raysegda.errors import InputError
from raysegda.runs.directory import Progress, RunDirectory
from raysegda.runtime.capacity import divide
from raysegda.runtime.display import Row, plain_lines
from raysegda.runtime.output import output_to
from raysegda.runtime.work_queue import MAX_LOSSES, NO_ROOM, TrainingTask, WorkQueue
from raysegda.storage.retry import WAITS

TASK = TrainingTask(RunDirectory(Path("run")))


def test_restarted_group_gets_its_task_again_but_not_for_ever():
    async def scenario():
        queue = WorkQueue(1)
        outcome = asyncio.create_task(queue.advance("first", TASK))
        for _ in range(MAX_LOSSES):
            assert await queue.take(0) == TASK
            assert not outcome.done() and await queue.may_restart(0, "gone")
        assert await outcome == "gone"
        outcome = asyncio.create_task(queue.advance("second", TASK))
        await asyncio.sleep(0)
        restarts = [await queue.may_restart(0, "no torch") for _ in range(MAX_LOSSES)]
        assert restarts == [True] * (MAX_LOSSES - 1) + [False]
        await queue.ended(0, "no torch")
        assert await outcome == "The workers cannot start: no torch"

    asyncio.run(scenario())


def test_groups_that_find_no_room_hand_over_their_task_and_leave_when_not_needed():
    async def scenario():
        queue = WorkQueue(3)
        outcome = asyncio.create_task(queue.advance("ticket", TASK))
        assert await queue.take(0) == TASK
        await queue.need(1)
        assert await queue.may_restart(0, "Its node is gone.") and await queue.may_restart(0, None)
        assert await queue.news() == ["run lost its workers. Restarting them.", NO_ROOM]
        assert [await queue.take(1), await queue.take(2)] == [TASK, "leave"]
        assert not await queue.may_restart(0, None)
        await queue.finish(1, None)
        assert await outcome is None

    asyncio.run(scenario())


@pytest.mark.parametrize("seed", range(40))
def test_all_the_workers_fit_on_the_nodes(seed):
    rng = np.random.default_rng(seed)
    gpus, workers, wanted, limit = rng.integers([0, 1, 1, 0], [3, 4, 20, 9]).tolist()
    nodes = [{"CPU": int(rng.integers(2, 17)), "GPU": gpus} for _ in range(rng.integers(3, 6))]
    device = str(rng.choice(["auto", "cpu"]))
    slots = divide(nodes, TrainSettings(workers=workers, device=device), wanted, limit or None)
    assert bool(slots.gpus) == (gpus > 0 and device == "auto")
    room = [
        min(node["CPU"] // slots.cpus, gpus * (1 // slots.gpus) if slots.gpus else math.inf)
        for node in nodes
    ]
    assert 1 <= slots.trials <= min(wanted, limit or wanted)
    assert slots.trials * workers <= sum(room)


@pytest.mark.parametrize(("workers", "limit", "expected"), [(2, None, (4, 1)), (1, 16, (16, 0.5))])
def test_eight_gpus(workers, limit, expected):
    slots = divide([{"CPU": 7, "GPU": 1}] * 8, TrainSettings(workers=workers), 36, limit)
    assert (slots.trials, slots.gpus) == expected


def test_gpu_is_refused_where_there_is_none():
    with pytest.raises(InputError, match=r"only 0 GPUs.*train\.device=cpu"):
        divide([{"CPU": 8}], TrainSettings(device="gpu"), 1, None)


@pytest.mark.parametrize("display", [plain_lines, live_table])
def test_display_shows_the_name_as_typed_and_the_time_left(display):
    console = Console(file=io.StringIO(), force_terminal=True, markup=False, highlight=False)
    with display(console) as show:
        show([Row("[red]a", 100, Progress("unfinished", 40, 12.34, 0.5))])
    for text in ("[red]a", "running", "40/100", "0:02:00 left", "mIoU 12.3"):
        assert text in console.file.getvalue()


def test_what_was_broken_off_has_not_failed():
    async def scenario():
        queue = WorkQueue(1)
        outcome = asyncio.create_task(queue.advance("ticket", TASK))
        assert await queue.take(0) == TASK
        await queue.close()
        assert not await queue.may_restart(0, "gone")
        await queue.ended(0, "gone")
        await asyncio.sleep(0)
        assert not outcome.done()

    asyncio.run(scenario())


def test_log_leaves_a_users_file_alone_and_waits_reach_the_terminal(tmp_path, capsys):
    (tmp_path / "ray.log").write_text("my notes")
    for word in ("first", "second"):
        with output_to(tmp_path / "ray.log"):
            print(word)
            WAITS.warning("Waiting for [it].")
    assert (tmp_path / "ray.log").read_text() == "my notes"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ray-2.log", "ray.log"]
    assert {"first", "second"} <= set((tmp_path / "ray-2.log").read_text().splitlines())
    assert capsys.readouterr().err == "Waiting for [it].\n" * 2
