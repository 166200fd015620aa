"""Each rule against a brute-force solution of its definition, and in whole fits."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from scipy import integrate, linalg, optimize

from numpyro_natgrad import NatGradSVI, rules
from numpyro_natgrad.core.estimators import Estimate
from numpyro_natgrad.core.proposal import Proposal
from numpyro_natgrad.core.rules import NAMED, as_rule
from numpyro_natgrad.geometry import Dense, Diagonal, LowRank
from numpyro_natgrad.geometry.product import Product

DISTINCT = [name for name in NAMED if name != "mirror_expectation"]
ALWAYS_INSIDE = ["projected", "retraction", "unconstrained"]
inv = np.linalg.inv


@functools.partial(jax.jit, static_argnums=0)
def textbook_search(rule, block, slope, curvature, size):
    def loss_of(q):
        raise AssertionError("A named rule at a given step size evaluates no loss.")

    estimate = Estimate(jnp.zeros(()), slope.ravel(), (curvature,), True, None, None)
    unused = jnp.full(slope.size, jnp.nan)
    proposal = Proposal(Product((block,), (1.0,)), estimate, unused, [size], [False], rule, False)
    return proposal.search(loss_of, jnp.array(False))


@dataclasses.dataclass
class Case:
    """N(mean, cov), and a loss's derivatives there: by the mean, and twice that by cov."""

    mean: np.ndarray
    cov: np.ndarray
    g: np.ndarray
    G: np.ndarray

    @classmethod
    def draw(cls, seed, n, lowest=-2.0, highest=1.5, slope=0.5):
        """The local G has eigenvalues from `lowest` to `highest`; under −1, H is indefinite."""
        rng = np.random.default_rng(seed)
        root = np.tril(rng.normal(size=(n, n)), -1) / 2 + np.diag(rng.uniform(0.7, 1.5, n))
        axes = inv(root).T @ np.linalg.qr(rng.normal(size=(n, n)))[0]
        G = axes * np.linspace(lowest, highest, n) @ axes.T
        return cls(rng.normal(size=n), root @ root.T, slope * axes @ rng.normal(size=n), G)

    def local(self):
        root = np.linalg.cholesky(self.cov)
        curvature = root.T @ self.G @ root + np.eye(len(root))
        return Dense(self.mean[None], root[None]), (root.T @ self.g)[None], curvature[None]

    def step(self, rule, size):
        """The new mean and covariance, and the share of the step size; 0 if it was skipped."""
        found = jax.device_get(textbook_search(as_rule(rule), *self.local(), float(size)))
        (mean,), (root,) = found.blocks[0]
        assert np.all(np.diag(root) > 0) and not np.triu(root, 1).any()
        return mean, root @ root.T, found.share * found.is_accepted

    def linear_in_expectation(self, mean, cov):
        by_first = self.g - self.G @ self.mean
        return by_first @ mean + np.sum(self.G * (cov + np.outer(mean, mean))) / 2

    def linear_in_natural(self, mean, cov):
        # The chain rule through m = P⁻¹(Pm) and S = P⁻¹.
        by_first = self.cov @ self.g
        by_precision = -np.outer(by_first, self.mean) - self.cov @ self.G @ self.cov / 2
        return by_first @ inv(cov) @ mean + np.sum(by_precision * inv(cov))

    def natural_step(self, size):
        """Precision × mean and the precision, after a step along the expectation gradient."""
        first = inv(self.cov) @ self.mean - size * (self.g - self.G @ self.mean)
        return first, inv(self.cov) + size * self.G

    def minimise(self, objective):
        """The local minimum that descent from this Gaussian reaches."""
        start = pack(self.mean, self.cov)
        found = optimize.least_squares(
            lambda x: central_difference(lambda y: objective(*unpack(y)), x), start, method="lm"
        )
        nearby = found.x + 1e-3 * np.random.default_rng(0).normal(size=(20, len(start)))
        assert all(objective(*unpack(x)) > objective(*unpack(found.x)) for x in nearby)
        return unpack(found.x)


def central_difference(function, x):
    return np.array([function(x + h) - function(x - h) for h in 1e-5 * np.eye(len(x))]) / 2e-5


def pack(mean, cov):
    root = np.linalg.cholesky(cov)
    return np.concatenate([mean, np.log(np.diag(root)), root[np.tril_indices(len(mean), -1)]])


def unpack(x):
    n = int(np.sqrt(2 * len(x) + 2.25) - 1.5)
    root = np.diag(np.exp(x[n : 2 * n]))
    root[np.tril_indices(n, -1)] = x[2 * n :]
    return x[:n], root @ root.T


def kl(mean, cov, other_mean, other_cov):
    ratio, offset = inv(other_cov) @ cov, mean - other_mean
    distance = offset @ inv(other_cov) @ offset
    return (np.trace(ratio) + distance - len(mean) - np.linalg.slogdet(ratio)[1]) / 2


def by_natural_step(case, size):
    first, precision = case.natural_step(size)
    return inv(precision) @ first, inv(precision)


def by_mirror_expectation(case, size):
    q = case.mean, case.cov
    return case.minimise(lambda *new: size * case.linear_in_expectation(*new) + kl(*new, *q))


def by_proximal(case, size):
    q = case.mean, case.cov
    return case.minimise(lambda *new: size * case.linear_in_natural(*new) + kl(*new, *q))


def by_mirror_natural(case, size):
    q = case.mean, case.cov
    return case.minimise(lambda *new: size * case.linear_in_natural(*new) + kl(*q, *new))


def by_projection(case, size, floor):
    """Minimise the Fisher distance over precisions of at least `floor` times the old one."""
    n, (first, target) = len(case.mean), case.natural_step(size)

    def unpacked(x):
        factor = x[n:].reshape(n, n)
        return x[:n], floor * inv(case.cov) + factor @ factor.T

    def distance(x):
        # The variance under q of the log density ratio that this difference stands for.
        shift, change = unpacked(x)[0] - first, unpacked(x)[1] - target
        linear = shift - change @ case.mean
        return linear @ case.cov @ linear + np.trace(change @ case.cov @ change @ case.cov) / 2

    start = np.concatenate([first, np.eye(n).ravel()])
    found = optimize.minimize(distance, start, jac="3-point", tol=1e-10)
    shift, precision = unpacked(found.x)
    return inv(precision) @ shift, inv(precision)


def by_retraction(case, size):
    """The second-order Taylor polynomial of the precision's geodesic, integrated numerically."""
    n, precision, short = len(case.mean), inv(case.cov), 1e-3

    def geodesic(_, state):
        at, speed = state.reshape(2, n, n)
        return np.ravel([speed, speed @ inv(at) @ speed])

    start = np.ravel([precision, size * case.G])
    ahead, behind = (
        integrate.solve_ivp(geodesic, (0, end), start, rtol=1e-12).y[: n * n, -1].reshape(n, n)
        for end in (short, -short)
    )
    bend = (ahead + behind - 2 * precision) / short**2
    cov = inv(precision + (ahead - behind) / (2 * short) + bend / 2)
    return case.mean - size * cov @ case.g, cov


def by_unconstrained(case, size):
    """The natural gradient in the unconstrained parameters, from their Fisher matrix."""
    start = pack(case.mean, case.cov)
    gradient = central_difference(lambda x: case.linear_in_expectation(*unpack(x)), start)
    means = central_difference(lambda x: unpack(x)[0], start)
    covs = inv(case.cov) @ central_difference(lambda x: unpack(x)[1], start)
    fisher = means @ inv(case.cov) @ means.T + np.einsum("aij,bji->ab", covs, covs) / 2
    return unpack(start - size * np.linalg.solve(fisher, gradient))


@pytest.mark.parametrize("n", [1, 2, 4])
@pytest.mark.parametrize(("lowest", "highest"), [(-2.0, 1.5), (0.4, 0.9)])
@pytest.mark.parametrize(
    ("rule", "size", "brute_force"),
    [
        ("backoff", 0.4, by_natural_step),
        ("mirror_expectation", 0.4, by_mirror_expectation),
        (rules.Projected(0.2), 0.9, functools.partial(by_projection, floor=0.2)),
        ("proximal", 0.12, by_proximal),
        ("mirror_natural", 0.3, by_mirror_natural),
        ("retraction", 0.9, by_retraction),
        ("unconstrained", 0.9, by_unconstrained),
    ],
    ids=list(NAMED),
)
def test_rule_matches_its_definition(rule, size, brute_force, lowest, highest, n):
    case = Case.draw(n, n, lowest, highest)
    mean, cov, share = case.step(rule, size)
    assert share == 1
    for ours, expected in zip((mean, cov), brute_force(case, size), strict=True):
        assert_allclose(ours, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_proximal_solves_its_equation_wherever_descent_finds_a_minimum(seed):
    case = Case.draw(seed, 4, -3.0, 0.5, slope=1.0)
    case = Case(np.zeros(4), np.eye(4), case.g, case.G)
    mean, cov, size = case.step(rules.Proximal(0.9, 60), 1.0)
    cross = np.outer(inv(cov) @ case.g, case.g)
    assert_allclose(cov - cov @ cov, size * case.G + size**2 * (cross + cross.T), atol=1e-12)
    assert_allclose(mean, -size * inv(cov) @ case.g, atol=1e-12)

    # At the size that it refused, descent from that solution runs off to a huge precision.
    precision, size = inv(cov), size / 0.9
    while np.linalg.eigvalsh(precision).max() < 2:
        cov, cross = inv(precision), np.outer(precision @ case.g, case.g)
        descent = size * case.G + size**2 * (cross + cross.T) + cov @ cov - cov
        assert np.abs(descent).max() > 1e-6
        precision = precision + 0.1 * precision @ descent @ precision


@pytest.mark.parametrize("name", DISTINCT)
def test_result_is_positive_definite(name):
    rng = np.random.default_rng(0)
    for seed in range(100):
        lowest, highest, slope = 10 ** rng.uniform(-2, 2, 3)
        case = Case.draw(seed, 4, -lowest, highest, slope)
        mean, cov, share = case.step(name, rng.uniform())  # checks the factor's diagonal
        assert np.isfinite(mean).all() and np.isfinite(cov).all()
        assert share == 1 or name not in ALWAYS_INSIDE


@pytest.mark.parametrize("name", DISTINCT)
def test_rules_agree_to_first_order(name):
    for seed in range(10):
        case = Case.draw(seed, 4)
        mean, cov, _ = case.step(name, 1e-7)
        assert_allclose((case.mean - mean) / 1e-7, case.cov @ case.g, atol=1e-5)
        assert_allclose((case.cov - cov) / 1e-7, case.cov @ case.G @ case.cov, atol=1e-5)


@pytest.mark.parametrize("name", DISTINCT)
def test_only_unconstrained_depends_on_the_coordinates(name):
    for seed in range(10):
        case, rng = Case.draw(seed, 4), np.random.default_rng(seed + 100)
        A, b = rng.normal(size=(4, 4)), rng.normal(size=4)
        back = inv(A)
        image = Case(A @ case.mean + b, A @ case.cov @ A.T, case.g @ back, back.T @ case.G @ back)
        (mean, cov, share), mapped = case.step(name, 0.8), image.step(name, 0.8)
        assert mapped[2] == share > 0
        assert_allclose(mapped[0], A @ mean + b, rtol=1e-6)
        assert np.allclose(mapped[1], A @ cov @ A.T, rtol=1e-6) == (name != "unconstrained")


@pytest.mark.parametrize("name", DISTINCT)
def test_diagonal_rows_step_as_one_dense_gaussian_would(name):
    # With a slope in one coordinate only, ggᵀ is diagonal too.
    mean, scale = np.arange(4.0), np.array([0.5, 1.0, 2.0, 3.0])
    slope, curvature = np.array([0.0, 0.4, 0.0, 0.0]), np.array([-2.0, 0.5, 1.0, 3.0])
    found = textbook_search(as_rule(name), Diagonal(mean, scale), slope, curvature, 0.9)
    dense = Case(mean, np.diag(scale**2), slope / scale, np.diag((curvature - 1) / scale**2))
    mean, cov, share = dense.step(name, 0.9)
    assert found.share == share
    assert_allclose(found.blocks[0].mean, mean, atol=1e-12)
    assert_allclose(np.diag(found.blocks[0].scale ** 2), cov, atol=1e-9)


def test_low_rank_block_backs_off():
    block = LowRank(jnp.zeros((1, 3)), jnp.ones((1, 3)), jnp.ones((1, 3, 1)))
    curvature = block.curvature(np.zeros((1, 1, 3)), np.zeros((1, 1, 3)), -2.0)
    found = textbook_search(rules.Backoff(), block, jnp.ones((1, 3)), curvature, 1.0)
    assert found.is_accepted and found.share < 1


@pytest.mark.parametrize(("lowest", "share"), [(-0.9, 1), (-3, 0.3), (-11, 0.09), (-12, 0)])
def test_backoff_tries_count_further_sizes_and_then_stays_put(lowest, share):
    case = Case.draw(0, 2, lowest)
    mean, cov, taken = case.step(rules.Backoff(factor=0.3, count=2), 1.0)
    assert taken == pytest.approx(share)
    for ours, expected in zip((mean, cov), by_natural_step(case, share), strict=True):
        assert_allclose(ours, expected)


def test_jitter_is_added_to_the_precision_and_then_to_the_covariance():
    case, jitter = Case.draw(0, 2, -3.0), 0.01 * np.eye(2)
    mean, cov, share = case.step(rules.Backoff(jitter=0.01), 1.0)
    first, precision = case.natural_step(0.25)
    assert share == 0.25
    assert_allclose(mean, inv(precision + jitter) @ first)
    assert_allclose(cov, inv(precision + jitter) + jitter)
    with pytest.raises(ValueError, match="dense Gaussians only"):
        rules.Backoff(jitter=0.01).step(Diagonal(*np.ones((2, 1))), np.ones(1), np.ones(1), 1.0)


@pytest.mark.parametrize("rule", [rules.Backoff(), rules.Projected(1e-40)])
def test_tiny_curvature_keeps_its_digits(rule):
    block, _, curvature = Case(np.zeros(2), np.eye(2), np.zeros(2), np.diag([0.0, 3.0])).local()
    found = textbook_search(rule, block, np.zeros((1, 2)), 1e-30 * curvature, 1.0)
    assert_allclose(found.blocks[0].root[0], np.diag([1e15, 5e14]))


def test_retraction_stays_inside_where_its_precision_could_not_be_factorised():
    assert Case.draw(0, 4, 0.0, 1e200).step("retraction", 1.0)[2] == 1
    case = Case(np.zeros(2), np.eye(2), np.ones(2), np.full((2, 2), 1e10))
    assert case.step("retraction", 1.0)[2] == 1


@pytest.mark.parametrize("curvature", [-1e4, 1e4, np.nan])
def test_a_variance_that_overflows_or_underflows_is_refused(curvature):
    case = Case(np.zeros(1), np.eye(1), np.ones(1), np.full((1, 1), curvature))
    mean, cov, share = case.step("unconstrained", 1.0)
    assert (mean.item(), cov.item(), share) == (0, 1, 0)


@pytest.mark.parametrize("name", ALWAYS_INSIDE)
def test_automatic_step_does_not_let_a_variance_collapse(name):
    estimate = Estimate(jnp.zeros(()), jnp.zeros(1), (jnp.full(1, 1e30),), True, None, None)
    q = Product((Diagonal(jnp.zeros(1), jnp.ones(1)),), (1.0,))
    proposal = Proposal(q, estimate, jnp.zeros(1), [1.0], [False], as_rule(name), True)
    found = jax.jit(lambda: proposal.search(lambda new: jnp.zeros(()), jnp.array(False)))()
    assert 1e-3 < found.blocks[0].scale[0] ** 2 < 0.1


def test_rules_are_frozen_and_hashable():
    assert as_rule("mirror_expectation") == as_rule("backoff") != as_rule("proximal")
    assert {rules.Backoff(jnp.array(0.5), np.int64(5))} == {rules.Backoff()}
    with pytest.raises(dataclasses.FrozenInstanceError):
        rules.Projected().floor = 0.5


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: as_rule("project"), ValueError, "no rule named 'project'.*projected"),
        (lambda: as_rule(rules.Backoff), TypeError, r"such as Backoff\(\)"),
        (lambda: rules.Backoff(factor=1), ValueError, "factor must be"),
        (lambda: rules.Backoff(jitter=-1), ValueError, "jitter must be"),
        (lambda: rules.Proximal(count=1.5), ValueError, "count must be"),
        (lambda: rules.MirrorNatural(count=-1), ValueError, "count must be"),
        (lambda: rules.Projected(float("nan")), ValueError, "floor must be"),
        (
            lambda: Case.draw(0, 2).step(rules.Custom(lambda g, G, size: (g, G)), 1.0),
            TypeError,
            "must return from_precision",
        ),
    ],
)
def test_bad_settings_are_explained(make, error, message):
    with pytest.raises(error, match=message):
        make()


# The cubature is exact for a Gaussian posterior, so these fits have closed forms.
MEAN = np.array([1.0, -2.0])
PRECISION = np.array([[4.0, 3.6], [3.6, 4.0]])


def gaussian(precision=PRECISION):
    z = numpyro.sample("z", dist.ImproperUniform(dist.constraints.real_vector, (), (2,)))
    numpyro.factor("density", -(z - MEAN) @ precision @ (z - MEAN) / 2)


def at_gaussian(mean, cov, precision=PRECISION):
    return Case(mean, cov, precision @ (mean - MEAN), precision - inv(cov))


def test_fixed_step_on_a_dense_guide_and_the_counts():
    svi = NatGradSVI(gaussian, AutoMultivariateNormal(gaussian), natgrad_lr=1.0, rule="backoff")
    start = {"auto_loc": np.zeros(2), "auto_scale_tril": np.eye(2)}
    state = svi.init(jax.random.key(0), PRECISION, init_params=start)
    mean, cov = np.zeros(2), np.eye(2)
    for precision, share in [(-1e3 * PRECISION, 0), (-0.2 * PRECISION, 0.25), (1e8 * PRECISION, 1)]:
        state, _ = svi.update(state, precision)
        mean, cov = by_natural_step(at_gaussian(mean, cov, precision), share)
        assert_allclose(state.params["auto_loc"], mean, atol=1e-9)
        assert_allclose(state.params["auto_scale_tril"], np.linalg.cholesky(cov), rtol=1e-7)
    assert (svi.report(state).shortened, svi.report(state).skipped) == (1, 1)


def test_scheduled_step_on_a_diagonal_guide_is_not_preconditioned():
    svi = NatGradSVI(
        gaussian, AutoNormal(gaussian), natgrad_lr=lambda t: 0.9 / (1 + t), rule="retraction"
    )
    state = svi.init(jax.random.key(0))
    mean, variance = np.array(state.params["z_auto_loc"]), np.full(2, 0.01)
    for size in 0.9, 0.45, 0.3:
        state, _ = svi.update(state)
        step = size * (np.diag(PRECISION) * variance - 1)
        variance = variance / (1 + step + step**2 / 2)
        mean = mean - size * variance * (PRECISION @ (mean - MEAN))
    assert_allclose(state.params["z_auto_loc"], mean)
    assert_allclose(state.params["z_auto_scale"] ** 2, variance)


def test_automatic_step_on_a_diagonal_guide():
    svi = NatGradSVI(gaussian, AutoNormal(gaussian), rule="proximal")
    # The first step stays inside the cone only after about 40 halvings.
    result = svi.run(jax.random.key(0), 1000, 1e12 * PRECISION, progress_bar=False)
    report = svi.report(result)
    assert report.converged and report.shortened and not report.skipped
    assert_allclose(result.params["z_auto_loc"], MEAN, atol=1e-6)
    assert_allclose(result.params["z_auto_scale"], 0.5e-6, rtol=0.1)


def test_a_rule_of_ones_own_on_a_batched_guide():
    def exponential(g, G, size):
        return rules.from_covariance(-size * g, jax.scipy.linalg.expm(-size * G))

    precisions = np.stack([PRECISION, np.eye(2)])

    def model():
        with numpyro.plate("rows", 2):
            numpyro.sample("z", dist.MultivariateNormal(MEAN, inv(precisions)))

    def guide():
        loc = numpyro.param("loc", np.zeros((2, 2)))
        lower = dist.constraints.lower_cholesky
        root = numpyro.param("root", np.stack([np.eye(2)] * 2), constraint=lower)
        with numpyro.plate("rows", 2):
            numpyro.sample("z", dist.MultivariateNormal(loc, scale_tril=root))

    svi = NatGradSVI(model, guide, natgrad_lr=0.5, rule=rules.Custom(exponential))
    params = svi.update(svi.init(jax.random.key(0)))[0].params
    assert_allclose(params["loc"], 0.5 * precisions @ MEAN)
    assert_allclose(
        params["root"] @ params["root"].mT, linalg.expm((np.eye(2) - precisions) / 2), atol=1e-12
    )
