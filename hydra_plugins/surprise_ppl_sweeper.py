"""The sweeper of `surprise-ppl -m`. Hydra takes one only from this namespace, which every Hydra
application imports, so the work is imported on use."""

from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class FusingSweeper(Sweeper):
    def __init__(self, params: dict[str, Any] | None = None) -> None:
        self.params = params or {}

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.hydra_context, self.config = hydra_context, config

    def sweep(self, arguments: list[str]) -> None:
        from surprise_ppl.experiments.sweeps.running import run_sweep

        assert self.hydra_context and self.config
        run_sweep(self.hydra_context, self.config, self.params, arguments)


ConfigStore.instance().store(
    "fusing", {"_target_": f"{__name__}.FusingSweeper", "params": None}, group="hydra/sweeper"
)
