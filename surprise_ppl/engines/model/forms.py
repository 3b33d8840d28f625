"""How each value of a model depends on its latent sites, proved from the primitives that compute it.

The proof holds for all inputs. A primitive with no rule here gives a value with no property at all,
so a model can be missed, but never mistaken.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp

from surprise_ppl.engines.model.graph import Graph, Slot, Step, latent_marker


@dataclass(frozen=True)
class Form:
    """What is known of a value that depends on the latents θ. Below, c and b are free of θ."""

    sites: frozenset[str]
    affine: bool = False  # c·θ + b, with any matrix c
    selective: bool = False  # each element depends on one element θᵢ of one site
    power: float | None = None  # each element is c·θᵢ^power
    copied: bool = False  # each element is θᵢ or 1 − θᵢ
    complemented: bool = False  # 1 − θᵢ may occur
    in_order: bool = False  # the last axis is still the site's last axis


_ALL = slice(None)
# Primitives that only move elements about, with the operands that are moved. The others are indices.
MOVED_OPERANDS = {
    **dict.fromkeys(("broadcast_in_dim", "reshape", "squeeze", "slice", "copy", "unstack"), _ALL),
    **dict.fromkeys(("transpose", "rev", "concatenate", "stack", "split", "tile", "pad"), _ALL),
    **dict.fromkeys(("dynamic_slice", "gather"), slice(1)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "select_n": slice(1, None),
}
_ORDER_KEEPING = {"broadcast_in_dim", "reshape", "squeeze", "slice", "copy", "unstack", "select_n"}
_EXPONENTS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}


def find_forms(graph: Graph) -> dict[Slot, Form]:
    """The form of every slot that depends on a latent."""
    forms: dict[Slot, Form] = {}
    scalar_sites = set()
    for step in graph.steps:
        operands = [forms.get(slot) for slot in step.inputs]
        if step.primitive is latent_marker:
            name = step.params["name"]
            form = Form(frozenset([name]), affine=True, selective=True, power=1, copied=True, in_order=True)
            if math.prod(graph.shape(step.outputs[0])) == 1:
                scalar_sites.add(name)
        elif any(operands):
            sites = frozenset().union(*(operand.sites for operand in operands if operand))
            scalar = len(sites) == 1 and sites <= scalar_sites
            form = _Rules(graph, step, operands, Form(sites, selective=scalar)).form()
        else:
            continue
        forms.update(dict.fromkeys(step.outputs, form))
    return forms


@dataclass
class _Rules:
    graph: Graph
    step: Step
    operands: Sequence[Form | None]
    unknown: Form  # the result when nothing can be proved

    @property
    def scalar(self) -> bool:
        """Whether a single number is the only latent involved, so that no sum can mix elements."""
        return self.unknown.selective

    def form(self) -> Form:
        name, first, last = self.step.name, self.operands[0], self.operands[-1]
        if name in MOVED_OPERANDS:
            return self._move()
        if name in ("add", "add_any", "sub"):
            return self._add()
        if first and last and name in ("mul", "div"):
            return self._product(first, last, -1 if name == "div" else 1)
        if last and not first and name in ("div", "mul"):
            return self._raise(last, -1 if name == "div" else 1)
        if name == "dot_general" and not (first and last):
            return self._mix(first or last)
        if first and not any(self.operands[1:]):
            return self._transform(first)
        return self.unknown

    def _transform(self, form: Form) -> Form:
        """Primitives in which only the first operand depends on the latents."""
        name, params = self.step.name, self.step.params
        if name == "convert_element_type":
            return form if jnp.issubdtype(params["new_dtype"], jnp.floating) else self.unknown
        if name in ("neg", "mul", "div"):
            return self._raise(form, 1)
        if name in ("reduce_sum", "cumsum"):
            return self._mix(form)
        if name in ("cholesky", "triangular_solve") and self.scalar:
            return self._raise(form, 0.5 if name == "cholesky" else -1)
        exponent = params["y"] if name == "integer_pow" else _EXPONENTS.get(name)
        if name == "pow":
            exponent = self.graph.number(self.step.inputs[1])
        return self.unknown if exponent is None else self._raise(form, exponent)

    def _raise(self, form: Form, exponent: float) -> Form:
        """c·value^exponent, element by element."""
        power = None if form.power is None else form.power * exponent
        affine = power == 1 or (form.affine and exponent == 1)
        return Form(form.sites, affine=affine, selective=form.selective, power=power)

    def _product(self, first: Form, second: Form, exponent: int) -> Form:
        if not self.scalar or first.power is None or second.power is None:
            return self.unknown
        power = first.power + exponent * second.power
        return replace(self.unknown, power=power, affine=power == 1)

    def _mix(self, form: Form | None) -> Form:
        """A linear map with constant coefficients."""
        assert form
        return replace(self.unknown, affine=form.affine, power=form.power if self.scalar else None)

    def _common_power(self, part: slice) -> float | None:
        """The power that these operands share. Zero is a multiple of any power of a scalar."""
        powers = {
            form.power if form else None
            for form, slot in zip(self.operands[part], self.step.inputs[part], strict=True)
            if form or not (self.scalar and self.graph.number(slot) == 0)
        }
        return powers.pop() if len(powers) == 1 else None

    def _add(self) -> Form:
        forms = [form for form in self.operands if form]
        result = replace(
            self.unknown,
            affine=all(form.affine for form in forms),
            selective=self.scalar or (len(forms) == 1 and forms[0].selective),
            power=self._common_power(_ALL) if self.scalar else None,
        )
        if self.step.name == "sub" and self.graph.number(self.step.inputs[0]) == 1 and forms[0].copied:
            return replace(result, copied=True, complemented=True)
        return result

    def _move(self) -> Form:
        part = MOVED_OPERANDS[self.step.name]
        moved = self.operands[part]
        forms = [form for form in moved if form]
        if len(forms) < sum(map(bool, self.operands)):  # an index depends on the latents
            return self.unknown
        pure = len(forms) == len(moved) and len(self.unknown.sites) == 1
        selective = self.scalar or (pure and all(form.selective for form in forms))
        return Form(
            self.unknown.sites,
            affine=all(form.affine for form in forms),
            selective=selective,
            power=self._common_power(part) if selective else None,
            copied=pure and all(form.copied for form in forms),
            complemented=any(form.complemented for form in forms),
            in_order=pure and all(form.in_order for form in forms) and self._keeps_last_axis(),
        )

    def _keeps_last_axis(self) -> bool:
        last_axis = self.graph.shape(self.step.inputs[MOVED_OPERANDS[self.step.name]][0])[-1:]
        if "slice_sizes" in self.step.params:
            return tuple(self.step.params["slice_sizes"][-1:]) == last_axis
        return self.step.name in _ORDER_KEEPING and self.graph.shape(self.step.outputs[0])[-1:] == last_axis
