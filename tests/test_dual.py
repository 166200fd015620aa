"""The dual method: q follows its prior at fixed sites."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from models import KEY
from numpyro import handlers
from numpyro.infer import autoguide
from scipy.linalg import block_diag

from numpyro_natgrad import NatGradSVI
from numpyro_natgrad.core.dual import tilted
from numpyro_natgrad.geometry import Dense

POSITIVE = dist.constraints.positive
Y = np.array([0.3, -1.2, 2.0, 0.9])
NOISE = 0.7
THETA = np.array([0.4, -0.2])
RATE = 0.05


def kernel(theta, size):
    distances = np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
    return jnp.exp(theta[1] - distances * jnp.exp(theta[0]))


def joint(y):
    """A correlated site, a log-normal one, and one whose prior is fixed."""
    theta = numpyro.param("theta", THETA)
    a = numpyro.sample("a", dist.MultivariateNormal(theta[0], kernel(theta, 2)))
    b = numpyro.sample("b", dist.LogNormal(theta[1], jnp.exp(theta[0])))
    c = numpyro.sample("c", dist.Normal())
    numpyro.sample("y", dist.Normal(jnp.append(a, jnp.array([jnp.log(b), c])) + c, NOISE), obs=y)


def joint_prior(theta):
    covariance = block_diag(kernel(theta, 2), np.exp(2 * theta[0]), 1)
    return np.array([theta[0], theta[0], theta[1], 0]), covariance


def rows(y, batch=None, mask=True):
    theta = numpyro.param("theta", THETA)
    with numpyro.plate("rows", len(y), subsample_size=batch), handlers.mask(mask=mask):
        z = numpyro.sample("z", dist.Normal(theta[0], jnp.exp(theta[1])))
        numpyro.sample("y", dist.Normal(z, NOISE), obs=numpyro.subsample(y, event_dim=0))


def rows_guide(y, batch=None, mask=True):
    with numpyro.plate("rows", len(y), subsample_size=batch), handlers.mask(mask=mask):
        loc = numpyro.param("loc", np.zeros(len(y)), event_dim=0)
        scale = numpyro.param("scale", np.full(len(y), 0.5), constraint=POSITIVE, event_dim=0)
        numpyro.sample("z", dist.Normal(loc, scale))


def rows_prior(theta, size):
    return np.full(size, theta[0]), np.exp(2 * theta[1]) * np.eye(size)


def pairs(y):
    theta = numpyro.param("theta", THETA)
    with numpyro.plate("pairs", 2), handlers.scale(scale=3.0):
        z = numpyro.sample("z", dist.MultivariateNormal(theta[0], kernel(theta, 2)))
        numpyro.sample("y", dist.Normal(z, NOISE).to_event(1), obs=y.reshape(2, 2))


def pairs_guide(y):
    loc, cholesky = numpyro.param("loc", np.zeros((2, 2))), dist.constraints.lower_cholesky
    root = numpyro.param("root", np.stack([np.eye(2)] * 2), constraint=cholesky)
    with numpyro.plate("pairs", 2), handlers.scale(scale=3.0):
        numpyro.sample("z", dist.MultivariateNormal(loc, scale_tril=root))


def natural(mean, covariance):
    precision = np.linalg.inv(covariance)
    return np.column_stack([precision @ mean, precision])


def moments(natural):
    covariance = np.linalg.inv(natural[:, 1:])
    return covariance @ natural[:, 0], covariance


class Reference:
    """y ~ N(design z, NOISE²) in closed form, after a natural step of size ½ from `start`."""

    def __init__(self, prior, design, y, start, weight=1.0):
        self.prior, self.design, self.y, self.weight = prior, design, y, weight
        target = design.T @ np.column_stack([y, design]) / NOISE**2
        self.sites = (natural(*start) - natural(*prior(THETA)) + target) / 2

    def q(self, theta):
        return moments(self.sites + natural(*self.prior(theta)))

    def loss(self, theta):
        (mean, covariance), (centre, prior) = self.q(theta), self.prior(theta)
        misfit = np.sum((self.y - self.design @ mean) ** 2)
        misfit += np.trace(self.design @ covariance @ self.design.T)
        ratio = np.linalg.solve(prior, covariance)
        kl = np.trace(ratio) - np.linalg.slogdet(ratio)[1]
        kl += (mean - centre) @ np.linalg.solve(prior, mean - centre)
        return self.weight * (misfit / NOISE**2 + kl) / 2

    def check(self, theta, mean, covariance):
        """The parameters after one SGD step, and the q that followed them."""
        slopes = [(self.loss(THETA + h) - self.loss(THETA - h)) / 2e-5 for h in 1e-5 * np.eye(2)]
        np.testing.assert_allclose((THETA - theta) / RATE, slopes, rtol=1e-6)
        expected = self.q(np.asarray(theta))
        np.testing.assert_allclose(mean, expected[0], atol=1e-10)
        np.testing.assert_allclose(covariance, expected[1], atol=1e-10)


def one_step(model, guide, **kwargs):
    svi = NatGradSVI(model, guide, optax.sgd(RATE), natgrad_lr=0.5, method="dual", **kwargs)
    start = svi.init(KEY, Y)
    state = svi.update(start, Y)[0]
    return jax.device_get(start.params), jax.device_get(state.params), svi.report(state), state


def test_a_joint_dense_guide_follows_at_fixed_sites():
    def q(params):
        return params["auto_loc"], params["auto_scale_tril"] @ params["auto_scale_tril"].T

    start, end, report, state = one_step(joint, autoguide.AutoMultivariateNormal(joint))
    reference = Reference(joint_prior, np.eye(4) + np.eye(4)[3], Y, q(start))
    reference.check(end["theta"], *q(end))
    assert report.dual == {"a": None, "b": None, "c": "its prior has no learnable parameter"}
    assert "Follow their prior: a, b\nDoes not follow: c (its prior has no" in repr(report)

    loss, steps = reference.loss, 1e-3 * np.eye(2)
    bends = [(loss(THETA + h) - 2 * loss(THETA) + loss(THETA - h)) / 1e-6 for h in steps]
    np.testing.assert_allclose(np.diag(state.fit.whitening.hessian), bends, rtol=0.01)


def test_scaled_dense_rows_follow_at_fixed_sites():
    def q(params):
        return params["loc"].ravel(), block_diag(*(params["root"] @ params["root"].mT))

    def prior(theta):
        return np.full(4, theta[0]), np.kron(np.eye(2), kernel(theta, 2))

    start, end, *_ = one_step(pairs, pairs_guide, rule="backoff")
    Reference(prior, np.eye(4), Y, q(start), weight=3.0).check(end["theta"], *q(end))


def test_diagonal_rows_follow_unless_masked_or_outside_the_batch():
    mask = np.array([True, False, True])
    start, end, *_ = one_step(rows, rows_guide, batch=3, mask=mask, rule="backoff")
    moved = (end["loc"] != start["loc"]) | (end["scale"] != start["scale"])
    assert moved.sum() == 2
    q = np.zeros(2), np.eye(2) / 4
    reference = Reference(lambda theta: rows_prior(theta, 2), np.eye(2), Y[moved], q, 4 / 3)
    reference.check(end["theta"], end["loc"][moved], np.diag(end["scale"][moved] ** 2))


def test_frozen_hyperparameters_give_salimbenis_iterates():
    def counts(y):
        f = numpyro.sample("f", dist.MultivariateNormal(0, kernel(numpyro.param("t", THETA), 4)))
        numpyro.sample("y", dist.Poisson(jnp.exp(f)), obs=y)

    def iterates(method):
        guide = autoguide.AutoMultivariateNormal(counts)
        svi = NatGradSVI(counts, guide, optax.sgd(0.0), natgrad_lr=0.3, method=method)
        states = [svi.init(KEY, np.arange(4))]
        for _ in range(20):
            states.append(svi.update(states[-1], np.arange(4))[0])
        assert svi.report(states[-1]).dual == ({"f": None} if method == "dual" else None)
        return np.concatenate([np.ravel(x) for state in states for x in state.params.values()])

    np.testing.assert_allclose(iterates("dual"), iterates("salimbeni"), rtol=0, atol=1e-9)


def test_the_cone_guard_and_a_schedule_that_goes_wrong():
    sizes = jnp.array([0.0, 1.5, jnp.nan])
    widen = optax.stateless(lambda g, _: jax.tree.map(jnp.ones_like, g))
    svi = NatGradSVI(rows, rows_guide, widen, natgrad_lr=lambda i: sizes[i], method="dual")
    # The prior's precision falls by 1.29, which is more than the first row has.
    scale = np.array([2.0, 0.5, 0.5, 0.5])
    state = svi.update(svi.init(KEY, Y, init_params={"scale": scale}), Y)[0]
    fall = np.exp(-2 * THETA[1]) - np.exp(-2 * THETA[1] - 2)
    np.testing.assert_allclose(state.params["scale"], [2.0, *(scale[1:] ** -2 - fall) ** -0.5])
    assert state.params["loc"][0] == 0
    assert svi.report(state).stayed == 1 and "left the cone: 1" in repr(svi.report(state))

    with pytest.raises(ValueError, match=r"is 1\.5 at step 1"):
        svi.update(state, Y)
    after, losses = jax.lax.scan(lambda s, _: svi.update(s, Y), state, length=2)
    assert np.isnan(losses).all() and svi.report(after).refused == 2
    assert "between 0 and 1" in svi.report(after).verdict
    jax.tree.map(np.testing.assert_array_equal, after.params, state.params)


def test_a_dense_row_outside_the_cone_stays_and_spoils_no_gradient():
    block = Dense(jnp.zeros((2, 2)), jnp.stack([jnp.eye(2)] * 2))
    change = np.array([np.diag([3.0, 0.0]), [[0.0, 2.0], [2.0, 0.0]]])
    tilt = jax.jit(lambda t: tilted(block, t * jnp.ones((2, 2)), t * change))
    moved, stays = tilt(1.0)
    assert stays.tolist() == [False, True]
    np.testing.assert_allclose(moved.mean, [[-0.25, -1], [0, 0]])
    np.testing.assert_allclose(moved.root, [np.diag([0.5, 1]), np.eye(2)])
    assert np.isfinite(jax.grad(lambda t: tilt(t)[0].root.sum())(1.0))


def assorted(y):
    theta = numpyro.param("theta", THETA)
    scale = jnp.exp(theta[1])
    plain = numpyro.sample("plain", dist.Normal(0, scale).expand([2, 3]).to_event(2))
    numpyro.sample("logged", dist.LogNormal(theta[0], 1))
    numpyro.sample("fixed", dist.Normal())
    numpyro.sample("child", dist.Normal(plain.sum(), scale))
    numpyro.sample("heavy", dist.Laplace(0, scale))
    numpyro.sample("correlated", dist.MultivariateNormal(0, kernel(theta, 2)))


def bent_guide(y):
    def normal(name):
        return dist.Normal(numpyro.param(f"{name}_loc", 0.0), numpyro.param(f"{name}_sd", 1.0))

    softplus = dist.transforms.SoftplusTransform()
    numpyro.sample("plain", dist.Delta(numpyro.param("point", np.zeros((2, 3))), event_dim=2))
    numpyro.sample("logged", dist.TransformedDistribution(normal("logged"), softplus))
    for name in ("fixed", "child", "heavy"):
        numpyro.sample(name, normal(name))
    numpyro.sample("correlated", dist.Normal(np.zeros(2)).to_event(1))


@pytest.mark.parametrize(
    ("guide", "plain", "logged", "correlated"),
    [
        (autoguide.AutoNormal, None, None, "keeps independent"),
        (autoguide.AutoDiagonalNormal, None, None, "keeps independent"),
        (autoguide.AutoLowRankMultivariateNormal, "low-rank", "low-rank", "low-rank"),
        (lambda _: bent_guide, "no natural steps", "guide's coordinates", "no natural steps"),
    ],
)
def test_the_report_says_why_a_site_does_not_follow(guide, plain, logged, correlated):
    svi = NatGradSVI(assorted, guide(assorted), method="dual")
    found = svi.report(svi.init(KEY, Y)).dual
    expected = {"fixed": "no learnable", "child": "another latent", "heavy": "not a Normal"}
    expected |= {"plain": plain, "logged": logged, "correlated": correlated}
    assert found.keys() == expected.keys()
    for name, words in expected.items():
        assert words in found[name] if words else found[name] is None


def test_an_unknown_method_is_refused():
    with pytest.raises(ValueError, match="must be 'salimbeni' or 'dual'; got 'Dual'"):
        NatGradSVI(rows, rows_guide, method="Dual")
