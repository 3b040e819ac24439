"""torch.distributed's start-up under Ray Train, without an open port on a single machine."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train.torch.config import TorchConfig, _setup_torch_process_group, _TorchBackend


class _LocalBackend(_TorchBackend):
    """Workers meet in a file. Torch's TCP store would listen on every interface."""

    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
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
