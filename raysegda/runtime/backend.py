"""Ray Train's TorchTrainer, adapted to a single machine and to a cluster without a dashboard."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train.torch import TorchTrainer
from ray.train.torch.config import TorchConfig, _setup_torch_process_group, _TorchBackend
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

from raysegda.runtime.cluster import EMBEDDED


class _LocalBackend(_TorchBackend):
    """Workers meet in a file. Torch's TCP store would listen on every interface."""

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size = len(worker_group)
        if size == 1:
            return
        self._folder = tempfile.TemporaryDirectory(prefix="raysegda-")
        meeting = Path(self._folder.name, "store").as_uri()
        ray.get(
            [
                worker_group.execute_single_async(
                    rank, _setup_torch_process_group, backend_config.backend, rank, size, meeting
                )
                for rank in range(size)
            ]
        )


@dataclass
class _LocalConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _LocalBackend


def torch_config(workers: int) -> TorchConfig:
    one_machine = workers == 1 or sum(node["Alive"] for node in ray.nodes()) == 1
    return _LocalConfig() if one_machine else TorchConfig()


class Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        if not os.environ.get(EMBEDDED):
            return callbacks
        # The cleaner needs the dashboard. Without one it only delays each run's end by 12 s.
        return [c for c in callbacks if not isinstance(c, PlacementGroupCleanerCallback)]
