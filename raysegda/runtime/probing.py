"""Calling functions in new processes on a chosen node, each with its share of a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysegda.config.experiment import OPERATIONAL_KEYS
from raysegda.config.loading import as_settings
from raysegda.config.parts import acting
from raysegda.config.schema import Config
from raysegda.errors import TrainingError
from raysegda.runtime.capacity import Resources
from raysegda.runtime.worker import explained

# These decide what a step costs, together with the parts that act.
SIZES = (
    *("model.", "data.", "plan.", "parts", "feature_loss.encoder", "contrast.samples"),
    *(
        "train.groups",
        "train.precision",
        "optim.kind",
        "teacher.flip",
        "teacher.model",
        "teacher.max_interval",
    ),
)


@dataclass(frozen=True)
class NodeKind:
    resources: Resources  # of one
    ids: list[str]


def node_kinds() -> list[NodeKind]:
    """Those that are up, and can be given work. Ray names a card's model among the resources."""
    kinds: dict[str, NodeKind] = {}
    for node in ray.nodes():
        resources = {k: v for k, v in node["Resources"].items() if not k.startswith("node:")}
        if node["Alive"] and resources.get("CPU"):
            counted = sorted(item for item in resources.items() if not item[0].endswith("memory"))
            kinds.setdefault(repr(counted), NodeKind(resources, [])).ids.append(node["NodeID"])
    return list(kinds.values())


def shape_of(config: Config) -> str:
    """The same for runs whose steps take the same time and memory."""
    settings = as_settings(config)
    if config.teacher.update != "dtu":
        del settings["teacher.max_interval"]
    keys = [key for key in settings if key.startswith(SIZES) and key not in OPERATIONAL_KEYS]
    return repr(([settings[key] for key in keys], [part.when for part in acting(config)]))


class _Process:
    def call(self, name: str, arguments: tuple[Any, ...]) -> tuple[Any, str | None]:
        try:
            return resolve_name(name)(*arguments), None
        except Exception as error:
            return None, explained(error) or f"{type(error).__name__}: {error}"


@dataclass(frozen=True)
class Processes:
    actors: list[Any]

    def call(self, name: str, *arguments: Any, seconds: float | None = None) -> Any:
        """All of them call `module:function` at once. Returns the first one's result."""
        calls = [actor.call.remote(name, arguments) for actor in self.actors]
        try:
            answers = ray.get(calls, timeout=seconds)
        except TimeoutError:
            raise
        except ray.exceptions.RayError as error:
            raise TrainingError(f"The process ended: {error}") from error
        if problem := next((problem for _, problem in answers if problem), None):
            raise TrainingError(problem)
        return answers[0][0]

    @property
    def first(self) -> "Processes":
        return Processes(self.actors[:1])


@contextmanager
def processes_on(node: str | None, count: int, gpus: float) -> Iterator[Processes]:
    place = NodeAffinitySchedulingStrategy(node, soft=False) if node else None
    kind = ray.remote(_Process).options(num_cpus=0, num_gpus=gpus, scheduling_strategy=place)
    actors: list[Any] = [kind.remote() for _ in range(count)]
    try:
        yield Processes(actors)
    finally:
        for actor in actors:
            ray.kill(actor)


@contextmanager
def copied_to(node: str, folder: Path) -> Iterator[None]:
    """A temporary folder of this machine's exists on the node too, under the same name."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    if not files or node == ray.get_runtime_context().get_node_id():
        yield
        return
    with processes_on(node, 1, 0) as process:
        # Nodes on one machine, or with a shared disk, see it already.
        if process.call("os.path:exists", folder):
            yield
            return
        process.call("os:makedirs", folder, 0o700)
        try:
            for file in files:
                process.call("raysegda.storage.files:write_bytes", file, file.read_bytes(), False)
            yield
        finally:
            process.call("shutil:rmtree", folder)
