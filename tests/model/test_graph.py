"""A primitive that the reader of jaxprs does not know makes a model non-conjugate, and nothing worse."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from scipy import stats

import surprise_ppl as sp

# Its parameters have names that the rules for other primitives read.
double = Primitive("double")
double.def_impl(lambda value, **_: 2 * value)
double.def_abstract_eval(lambda value, **_: value)
mlir.register_lowering(double, mlir.lower_fun(lambda value, **_: 2 * value, multiple_results=False))
batching.defvectorized(double)
ad.deflinear2(double, lambda cotangent, _, **params: [double.bind(cotangent, **params)])

SLOW = pytest.mark.slow
DOUBLINGS = [
    pytest.param(lambda mean: double.bind(mean, slice_sizes=(3, 4), y="two", name=None), id="new"),
    pytest.param(jax.checkpoint(lambda mean: 2 * mean), id="checkpoint", marks=SLOW),
    pytest.param(lambda m: lax.fori_loop(0, 2, lambda _, total: total + m, 0.0), id="scan", marks=SLOW),
    pytest.param(lambda m: lax.cond(m > 0, lambda: 2 * m, lambda: m + m), id="cond", marks=SLOW),
]


@pytest.mark.parametrize("doubled", DOUBLINGS)
def test_an_unknown_primitive_is_not_conjugate(doubled):
    def model(x=None):
        mean = numpyro.sample("mean", dist.Normal(0.0, 3.0))
        numpyro.sample("x", dist.Normal(doubled(mean), 1.0), obs=x)

    with pytest.raises(sp.InputError, match="not conjugate"):
        sp.observe(model, [4.0], engine="conjugate")
    result = sp.observe(model, [4.0], outputs="shannon")
    assert result.attrs["engine"] == "grid"
    np.testing.assert_allclose(result["shannon"], -stats.norm(0, 37**0.5).logpdf(4), rtol=1e-5)
