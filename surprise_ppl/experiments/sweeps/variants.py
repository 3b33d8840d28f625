"""One config for each combination of the axes that are not numbers, with only the settings that suit it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from surprise_ppl.engines.model.reading import parameters_of
from surprise_ppl.errors import InputError
from surprise_ppl.experiments.groups import CONF, GROUPS, keys_in
from surprise_ppl.experiments.study.models import load_model
from surprise_ppl.experiments.sweeps.axes import Axes

type Path = tuple[Any, ...]  # of a setting, such as ("rule", "m")


@dataclass
class Variant:
    labels: dict[str, Any]  # the swept keys and their values here
    overrides: list[str]
    config: DictConfig
    options: Mapping[str, str]  # the one chosen in each group
    foreign: set[Path] = field(default_factory=set)  # the settings that are meant for other variants

    def settings(self, numbers: Mapping[str, Any]) -> dict[str, Any]:
        """With these keys set, and interpolations resolved."""
        for key, value in numbers.items():
            OmegaConf.update(self.config, key, value, force_add=True)
        settings: Any = OmegaConf.to_container(self.config, resolve=True, throw_on_missing=True)
        for *parents, key in self.foreign:
            within(settings, parents).pop(key, None)
        return settings

    def keeps(self, key: str) -> bool:
        path = tuple(key.split("."))
        return not any(path[: len(foreign)] == foreign for foreign in self.foreign)


def within(settings: Any, path: Any) -> Any:
    for key in path:
        settings = settings[key]
    return settings


def variants_of(axes: Axes, master: DictConfig, loader: ConfigLoader) -> list[Variant]:
    variants = []
    for choices in product(*axes.choices.values()):
        overrides = [choice.override for choice in choices]
        config = loader.load_sweep_config(master, overrides)
        HydraConfig.instance().set_config(config)  # for ${hydra:...}
        labels = {key: c.label for key, c in zip(axes.choices, choices, strict=True) if c.label is not None}
        task = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        variants.append(Variant(labels, overrides, task, dict(config.hydra.runtime.choices)))
    _restore_built_in_models(variants)
    _mark_foreign(variants)
    return variants


def _restore_built_in_models(variants: list[Variant]) -> None:
    """Where `custom` is among the observers, `observer.model` is meant for it alone."""
    if any(variant.options.get("observer") == "custom" for variant in variants):
        for variant in variants:
            if (name := variant.options.get("observer")) != "custom" and keys_in(f"observer/{name}"):
                variant.config.observer.model = OmegaConf.load(CONF / f"observer/{name}.yaml").model
                variant.labels.pop("observer.model", None)


def _mark_foreign(variants: list[Variant]) -> None:
    """A setting that no variant takes stays in all, to be reported as the mistake that it is."""
    for group in GROUPS:
        taken = [_keys_taken(variant, group) for variant in variants]
        for variant, own in zip(variants, taken, strict=True):
            for path in _paths(variant.config.get(group), group) if own is not None else ():
                if path[-1] not in (own or ()) and any(keys is None or path[-1] in keys for keys in taken):
                    variant.foreign.add(path)
    for variant in variants:
        variant.labels = {key: value for key, value in variant.labels.items() if variant.keeps(key)}


def _paths(settings: Any, group: str) -> Iterator[Path]:
    for key in settings if isinstance(settings, DictConfig) else ():
        if (group, key) == ("observer", "params"):
            yield from ((group, key, path[-1]) for path in _paths(settings.params, ""))
        else:
            yield group, key


def _keys_taken(variant: Variant, group: str) -> set[str] | None:
    """None where they can't be told: for a user's own option, or an observer that fails to load."""
    if group != "observer":
        return set(keys_in(f"{group}/{variant.options.get(group)}")) or None
    try:
        return {"model", *parameters_of(load_model(OmegaConf.select(variant.config, "observer.model"))[0])}
    except InputError:
        return None
