"""The compiled functions that run one tile, sharded over the devices by lane."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from surprise_ppl.drivers import scan
from surprise_ppl.drivers.batching.devices import Devices
from surprise_ppl.drivers.plan import Plan
from surprise_ppl.engines.interface import Belief

_LANES = "lanes"
COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


class Kernels(NamedTuple):
    begin: Callable[[scan.Setup], Any]
    advance: Callable[[scan.Setup, Belief, Mapping[str, Any]], Any]


def _lanes_first[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), tree)


def _lanes_last[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), tree)


def _tile(plan: Plan, setup: scan.Setup, belief: Belief, trials: Mapping[str, jax.Array]) -> Any:
    belief, (outputs, faults) = scan.advance(plan, setup, belief, trials)
    if plan.truths is not None:
        outputs = {name: values.sum(axis=0, keepdims=True) for name, values in outputs.items()}
    return belief, outputs, faults


def _sharded(run: Callable[..., Any], devices: Devices) -> Callable[..., Any]:
    """Each device runs its own share of the lanes, with its own loops, and none waits for another."""
    if len(devices.members) == 1:
        return run

    def on_device(constants: Any, seed: Any, laned: Any) -> Any:
        arguments, rule, *others = _lanes_last(laned)
        return _lanes_first(run(scan.Setup(constants, arguments, rule, seed), *others))

    whole, split = PartitionSpec(), PartitionSpec(_LANES)
    mesh = Mesh(np.array(devices.members), (_LANES,))
    mapped = jax.shard_map(
        on_device, mesh=mesh, in_specs=(whole, whole, split), out_specs=split, check_vma=False
    )

    def sharded(setup: scan.Setup, *others: Any) -> Any:
        return _lanes_last(
            mapped(setup.constants, setup.seed, _lanes_first((setup.arguments, setup.rule, *others)))
        )

    return sharded


@functools.lru_cache(maxsize=256)
def kernels(plan: Plan, devices: Devices) -> Kernels:
    begin, advance = (_sharded(functools.partial(run, plan), devices) for run in (scan.begin, _tile))
    return Kernels(jax.jit(begin), jax.jit(advance, compiler_options=COMPILER_OPTIONS))
