"""Computing in float64 inside a program that runs in JAX's default float32.

`jax.enable_x64` alone can't do it. `jit`, `grad` and `vmap` go back over a function's operations after it has
returned, when the setting is off again. So the function becomes one primitive, with float32 operands and
results, and each transformation of it is the same primitive around the transformed function.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

type _Flat = Callable[..., Sequence[Any]]

_call = Primitive("in_float64")
_call.multiple_results = True


def in_float64[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """The function's result, computed with float64 enabled and rounded to the caller's precision.

    Arguments keep their types, so a NumPy float64 arrives whole. The function must close over no tracer.
    """
    if jax.config.jax_enable_x64:
        return function(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)]
    known, structures = _replaced(leaves, places, [None] * len(places)), []

    def flat(*traced: Any) -> list[Any]:
        results, tree = jax.tree.flatten(
            function(*jax.tree.unflatten(structure, _replaced(known, places, traced)))
        )
        structures.append(tree)
        return [result.astype(jnp.float32) if _is_real(result) else result for result in results]

    results = _call.bind(*(leaves[place] for place in places), function=flat)
    return jax.tree.unflatten(structures[0], results)


def _is_real(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def _replaced(values: Sequence[Any], places: Iterable[int], others: Iterable[Any]) -> list[Any]:
    changes = dict(zip(places, others, strict=True))
    return [changes.get(place, value) for place, value in enumerate(values)]


def _evaluate(*operands: Any, function: _Flat) -> Sequence[Any]:
    arrays = [jnp.asarray(operand) for operand in operands]  # or a Python number would become a float64
    with jax.enable_x64(True):
        return function(*arrays)


def _types(*operands: Any, function: _Flat) -> list[Any]:
    with jax.enable_x64(True):
        results = jax.eval_shape(function, *(jax.ShapeDtypeStruct(one.shape, one.dtype) for one in operands))
    return [jax.core.ShapedArray(result.shape, result.dtype) for result in results]


def _lower(context: Any, *operands: Any, function: _Flat) -> Any:
    with jax.enable_x64(True):
        return mlir.lower_fun(function)(context, *operands)


def _batch(_: Any, operands: Sequence[Any], axes: Sequence[int | None], *, function: _Flat) -> Any:
    is_batched = any(axis is not None for axis in axes)
    results = _call.bind(*operands, function=jax.vmap(function, tuple(axes)) if is_batched else function)
    return results, [0 if is_batched else None] * len(results)


def _push_forward(primals: Sequence[Any], tangents: Sequence[Any], *, function: _Flat) -> Any:
    results, count = _call.bind(*primals, function=function), len(primals)
    moving = [place for place, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    real = [place for place, result in enumerate(results) if _is_real(result)]

    def derivative(*operands: Any) -> list[Any]:
        at, along = operands[:count], operands[count:]
        start = tuple(at[place] for place in moving)
        changes = jax.jvp(lambda *values: function(*_replaced(at, moving, values)), start, along)[1]
        return [changes[place] for place in real]

    changes = _call.bind(*primals, *(tangents[place] for place in moving), function=derivative)
    return results, _replaced([ad.Zero(jax.typeof(one).to_tangent_aval()) for one in results], real, changes)


def _transpose(cotangents: Sequence[Any], *operands: Any, function: _Flat) -> list[Any]:
    types = {place: one.aval for place, one in enumerate(operands) if ad.is_undefined_primal(one)}
    count, given = (
        len(operands),
        [place for place, one in enumerate(cotangents) if not isinstance(one, ad.Zero)],
    )

    def transposed(*values: Any) -> Sequence[Any]:
        def linear(*inputs: Any) -> list[Any]:
            results = function(*_replaced(values[:count], types, inputs))
            return [results[place] for place in given]

        return jax.vjp(linear, *(values[place] for place in types))[1](list(values[count:]))

    at = _replaced(operands, types, (jnp.zeros(one.shape, one.dtype) for one in types.values()))
    results = _call.bind(*at, *(cotangents[place] for place in given), function=transposed)
    return _replaced([None] * count, types, results)


_call.def_impl(_evaluate)
_call.def_abstract_eval(_types)
mlir.register_lowering(_call, _lower)
batching.fancy_primitive_batchers[_call] = _batch
ad.primitive_jvps[_call] = _push_forward
ad.primitive_transposes[_call] = _transpose
