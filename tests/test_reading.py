"""Reading guides, checked against NumPyro's own distributions and losses."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import handlers, param, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints, transforms
from numpyro.infer import (
    Trace_ELBO,
    TraceEnum_ELBO,
    TraceGraph_ELBO,
    TraceMeanField_ELBO,
    autoguide,
)
from scipy.stats import multivariate_normal, norm

from numpyro_natgrad.geometry import Dense, Diagonal
from numpyro_natgrad.reading import read_guide

KEY = jax.random.key(0)
Y = np.array([0.3, -1.0, 2.0])
MASK = np.array([True, False, True])


def shapes_of(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jnp.result_type(x)), tree)


def declared(guide, *args):
    """The shapes of the guide's parameters. An autoguide must already be set up."""

    def run():
        trace = handlers.trace(handlers.seed(guide, KEY)).get_trace(*args)
        return {name: site["value"] for name, site in trace.items() if site["type"] == "param"}

    return jax.eval_shape(run)


def read(guide, *args, **options):
    return read_guide(guide, declared(guide, *args), args, {}, **options)


def random_blocks(binding, shapes):
    rng = np.random.default_rng(1)
    blocks = jax.tree.map(
        lambda x: rng.uniform(0.3, 1.0, x.shape), jax.eval_shape(binding.read, shapes)
    )
    return tuple(b._replace(root=np.tril(b.root)) if isinstance(b, Dense) else b for b in blocks)


def log_q(block, draw):
    """Each row's log density, by SciPy."""
    if isinstance(block, Diagonal):
        return norm.logpdf(draw, block.mean, block.scale)
    if isinstance(block, Dense):
        root = block.root
    else:
        rows, n = block.mean.shape
        identity = np.broadcast_to(np.eye(n), (rows, n, n))
        root = block.scale[..., None] * np.concatenate([identity, block.factor], axis=-1)
    rows = zip(draw, block.mean, root @ root.mT, strict=True)
    return np.array([multivariate_normal.logpdf(*row) for row in rows])


class RecordDraws(numpyro.primitives.Messenger):
    """Notes what each site's Gaussian drew, before any transform."""

    def __init__(self, fn):
        super().__init__(fn)
        self.draws = {}

    def postprocess_message(self, msg):
        if msg["type"] == "sample":
            steps = msg["intermediates"]
            self.draws[msg["name"]] = steps[0][0] if steps else msg["value"]


def check_binding(model, guide, *args, loss=None, oracle=None, others=None):
    """Pinned loss + weighted log q(draw) is NumPyro's loss at that draw; blocks round-trip."""
    shapes = declared(guide, *args)
    binding = read_guide(guide, shapes, args, {})
    others = others or {}
    assert binding.reasons.keys() == others.keys()
    blocks = random_blocks(binding, shapes)
    seeded = handlers.seed(guide, 1)

    def run(blocks):
        params = binding.write(blocks) | others
        recorder = RecordDraws(seeded)
        handlers.substitute(recorder, params)(*args)
        draws = [
            jnp.concatenate([recorder.draws[name].ravel() for name, _ in sites]).reshape(
                -1, *block.mean.shape[1:]
            )
            for sites, block in zip(binding.sites, blocks, strict=True)
        ]
        # The pinned loss must not notice that the bound parameters are spoilt.
        spoilt = {name: params[name] * jnp.nan for name in binding.natural} | others
        return (
            params,
            binding.read(params),
            draws,
            binding.batch(seeded, params, args, {}),
            (loss or Trace_ELBO()).loss(KEY, spoilt, model, binding.pin(seeded, draws), *args),
            (oracle or Trace_ELBO()).loss(KEY, params, model, seeded, *args),
        )

    compiled = jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})
    params, again, draws, batch, total, expected = jax.tree.map(np.asarray, compiled(blocks))
    assert jax.tree.map(np.shape, params) == {name: s.shape for name, s in shapes.items()}
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-9), again, blocks)
    for block, draw, rows in zip(blocks, draws, batch, strict=True):
        if rows.index is not None:
            block = type(block)(*(array[rows.index] for array in block))
        total = total + np.sum(rows.weight * log_q(block, draw))
    assert_allclose(total, expected, rtol=1e-9)
    return binding


def loc(shape=3, name="loc", **options):
    return param(name, jnp.zeros(shape), **options)


def scale(shape=3, name="scale", constraint=constraints.positive, **options):
    return param(name, jnp.ones(shape), constraint=constraint, **options)


def free(shape=3):
    return param("free", np.ones(shape))


def matrix(constraint, batch=(), **options):
    return param("matrix", jnp.tile(np.eye(3), (*batch, 1, 1)), constraint=constraint, **options)


def guide_of(make, **options):
    return lambda y: sample("z", make(), **options)


# Autoguides


def grouped_model(y):
    with plate("groups", 3):
        mean = sample("mean", dist.Normal())
        noise = sample("noise", dist.HalfNormal())
        sample("y", dist.Normal(mean, noise), obs=y)


def set_up(guide, *args):
    handlers.seed(guide, KEY)(*args)
    return guide


@pytest.mark.parametrize(
    "name",
    [
        "AutoNormal",
        "AutoDiagonalNormal",
        "AutoMultivariateNormal",
        "AutoLowRankMultivariateNormal",
        "AutoBatchedMultivariateNormal",
        "AutoBatchedLowRankMultivariateNormal",
    ],
)
def test_gaussian_autoguides(name):
    guide = set_up(getattr(autoguide, name)(grouped_model), Y)
    assert len(check_binding(grouped_model, guide, Y).sites) == 1


def test_guide_list_with_a_part_that_is_not_gaussian():
    guide = autoguide.AutoGuideList(grouped_model)
    for part, site in [(autoguide.AutoMultivariateNormal, "mean"), (autoguide.AutoDelta, "noise")]:
        guide.append(part(handlers.block(handlers.seed(grouped_model, 0), expose=[site, "groups"])))
    others = {"noise_auto_loc": np.ones(3)}
    binding = check_binding(grouped_model, set_up(guide, Y), Y, others=others)
    assert binding.reasons == {"noise_auto_loc": "site 'noise' is not Gaussian"}


@pytest.mark.parametrize(
    "name, reason", [("AutoIAFNormal", "flow"), ("AutoDAIS", "shares 'auto_z_0_loc'")]
)
def test_autoguides_that_are_not_gaussian(name, reason):
    binding = read(set_up(getattr(autoguide, name)(grouped_model), Y), Y)
    assert binding.natural == ()
    assert any(reason in text for text in binding.reasons.values())


@pytest.mark.parametrize("name", ["AutoNormal", "AutoMultivariateNormal"])
def test_plain_autoguides_are_read_without_compiling(name, caplog):
    guide = set_up(getattr(autoguide, name)(grouped_model), Y)
    shapes = declared(guide, Y)
    with jax.log_compiles():
        assert read_guide(guide, shapes, (Y,), {}).reasons == {}
    assert "Compiling" not in caplog.text


def test_a_huge_dense_guide_is_read_from_shapes():
    n = 1_000_000

    def guide():
        root = param("root", lambda key: jnp.eye(n), constraint=constraints.lower_cholesky)
        sample("z", dist.MultivariateNormal(param("loc", jnp.zeros(n)), scale_tril=root))

    shapes = {"loc": jax.ShapeDtypeStruct((n,), float), "root": jax.ShapeDtypeStruct((n, n), float)}
    assert read_guide(guide, shapes, (), {}).natural == ("loc", "root")


# Hand-written guides


def vector_model(y):
    z = sample("z", dist.Normal(np.zeros(3), 2.0).to_event(1))
    sample("y", dist.Normal(z, 0.5).to_event(1), obs=y)


def low_rank(cov_diag):
    return dist.LowRankMultivariateNormal(loc(), loc((3, 2), "factor"), cov_diag)


SPELLINGS = {
    "constraint": lambda: dist.Normal(loc(), scale()).to_event(1),
    "no constraint": lambda: dist.Normal(loc(), free()).to_event(1),
    "exp": lambda: dist.Normal(loc(), jnp.exp(free())).to_event(1),
    "log variance": lambda: dist.Normal(loc(), jnp.exp(free() / 2)).to_event(1),
    "softplus": lambda: dist.Normal(loc(), jax.nn.softplus(free())).to_event(1),
    "floor": lambda: dist.Normal(loc(), jax.nn.softplus(free()) + 1e-3).to_event(1),
    "variance": lambda: dist.Normal(loc(), jnp.sqrt(scale())).to_event(1),
    "reshaped": lambda: dist.Normal(loc((3, 1))[:, 0], scale((1, 3)).ravel()).to_event(1),
    "log normal": lambda: dist.LogNormal(loc(), scale()).to_event(1),
    "transformed": lambda: dist.TransformedDistribution(
        dist.Normal(loc(2), scale(2)), transforms.StickBreakingTransform()
    ),
    "masked": lambda: dist.Normal(loc(), scale()).mask(MASK).to_event(1),
    "cholesky": lambda: dist.MultivariateNormal(
        loc(), scale_tril=matrix(constraints.softplus_lower_cholesky)
    ),
    "covariance": lambda: dist.MultivariateNormal(loc(), matrix(constraints.positive_definite)),
    "precision": lambda: dist.MultivariateNormal(
        loc(), precision_matrix=matrix(constraints.positive_definite)
    ),
    "low rank": lambda: low_rank(scale()),
    "low rank, log scale": lambda: low_rank(jnp.exp(free()) ** 2),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_a_gaussian(name):
    check_binding(vector_model, guide_of(SPELLINGS[name]), Y)


def test_a_scale_below_the_floor_is_written_as_the_floor():
    binding = read(guide_of(SPELLINGS["floor"]), Y)
    (block,) = binding.read(binding.write([Diagonal(np.zeros(3), np.full(3, 1e-9))]))
    assert_allclose(block.scale, 1e-3)


def test_normal_sites_share_a_block_and_keep_their_own_weights():
    def sites(a, b, c):
        sample("a", a.expand((1, 1)))
        weights = handlers.scale(scale=np.array([2.0, 3.0, 4.0]))
        with weights, handlers.mask(mask=MASK), numpyro.plate_stack("plates", [2, 3]):
            sample("b", b.to_event(1))
        with handlers.mask(mask=False):
            sample("c", c)

    def model():
        sites(dist.Normal(), dist.Normal(np.zeros(2)), dist.MultivariateNormal(0.0, np.eye(3)))

    def guide():
        sites(
            dist.Normal(loc((), "a_loc"), scale((), "a_scale")),
            dist.Normal(loc((2, 3, 2)), scale((2, 3, 2))),
            dist.MultivariateNormal(loc(3, "c_loc"), matrix(constraints.positive_definite)),
        )

    binding = check_binding(model, guide)
    assert binding.sites == ((("a", 1), ("b", 12)), (("c", 1),))
    assert binding.local == (False, False)


def test_an_unweighted_batch_does_not_run_the_guide():
    binding = read(guide_of(SPELLINGS["constraint"]), Y)
    assert binding.batch(None, {}, (), {}) == ((None, 1.0),)


# Subsampling


def local_model(y):
    shift = sample("shift", dist.Normal())
    with plate("rows", 7, subsample_size=3):
        z = sample("z", dist.Normal(shift, 1.0).expand([3]).to_event(1))
        sample("y", dist.Normal(z.sum(-1)), obs=numpyro.subsample(y, 0))


def local_guide(make):
    def guide(y):
        sample("shift", dist.Normal(loc((), "shift_loc"), scale((), "shift_scale")))
        with plate("rows", 7, subsample_size=3) as index:
            sample("z", make(index, y))

    return guide


LOCAL = {
    "event_dim": lambda i, y: dist.Normal(
        loc((7, 3), event_dim=1), scale((7, 3), event_dim=1)
    ).to_event(1),
    "subsample": lambda i, y: dist.Normal(
        numpyro.subsample(loc((7, 3)), 1), numpyro.subsample(jnp.exp(free((7, 3))), 1)
    ).to_event(1),
    "indexed and masked": lambda i, y: (
        dist.Normal(loc((7, 3))[i], scale((7, 3))[i]).to_event(1).mask(jnp.asarray(y)[i] > 2)
    ),
    "dense": lambda i, y: dist.MultivariateNormal(
        loc((7, 3))[i], scale_tril=matrix(constraints.lower_cholesky, (7,))[i]
    ),
    "low rank": lambda i, y: dist.LowRankMultivariateNormal(
        loc((7, 3))[i], loc((7, 3, 1), "factor")[i], scale((7, 3))[i]
    ),
}


@pytest.mark.parametrize("name", LOCAL)
def test_local_sites(name):
    binding = check_binding(local_model, local_guide(LOCAL[name]), np.arange(7.0))
    assert binding.local == (False, True)


def test_local_sites_of_an_autoguide():
    y = np.arange(7.0)
    binding = check_binding(local_model, set_up(autoguide.AutoNormal(local_model), y), y)
    assert binding.sites == ((("shift", 1),), (("z", 21),))


def test_rows_under_two_subsampled_plates():
    def guide():
        with plate("a", 4, subsample_size=2, dim=-3), plate("b", 5, subsample_size=2, dim=-1):
            sample("z", dist.Normal(loc((4, 2, 5), event_dim=0), scale((4, 2, 5), event_dim=0)))

    a, b = jnp.array([3, 0]), jnp.array([4, 1])
    (rows,) = read(guide).batch(handlers.substitute(guide, {"a": a, "b": b}), {}, (), {})
    assert_array_equal(rows.index, np.arange(40).reshape(4, 2, 5)[a][..., b].ravel())
    assert_array_equal(rows.weight, np.full(8, 5.0))


# Losses


def mixture_model(y):
    mean = sample("mean", dist.Normal())
    noise = sample("noise", dist.LogNormal())
    with plate("rows", 3):
        label = sample("label", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        sample("y", dist.Normal(mean * label, noise), obs=y)


def gaussian_guide(y, **infer):
    sample("mean", dist.Normal(loc(()), scale(())), infer=infer)
    sample("noise", dist.LogNormal(loc((), "noise_loc"), scale((), "noise_scale")))


def discrete_guide(y):
    gaussian_guide(y)
    with plate("rows", 3):
        sample("label", dist.Bernoulli(logits=loc(3, "logits")))


def test_mean_field_loss_falls_back_from_the_analytic_kl():
    def model(y):
        sample(
            "y",
            dist.Normal(sample("mean", dist.Normal()), sample("noise", dist.LogNormal())),
            obs=y,
        )

    check_binding(model, gaussian_guide, 1.0, loss=TraceMeanField_ELBO())
    check_binding(vector_model, guide_of(SPELLINGS["exp"]), Y, loss=TraceMeanField_ELBO())


def test_enumerated_loss():
    loss = TraceEnum_ELBO(max_plate_nesting=1)
    check_binding(mixture_model, gaussian_guide, Y, loss=loss, oracle=loss)


def test_enumerated_loss_that_asks_for_an_analytic_kl():
    loss, draws = TraceEnum_ELBO(max_plate_nesting=1), [np.array([0.5, 0.1])]

    def pinned_loss(guide):
        pinned = read(guide, Y).pin(guide, draws)
        return jax.jit(lambda: loss.loss(KEY, {}, mixture_model, pinned, Y))()

    assert pinned_loss(lambda y: gaussian_guide(y, kl="analytic")) == pinned_loss(gaussian_guide)


def test_graph_loss_with_a_discrete_site():
    loss = TraceGraph_ELBO()
    others = {"logits": np.ones(3)}
    check_binding(mixture_model, discrete_guide, Y, loss=loss, oracle=loss, others=others)


@pytest.mark.parametrize(
    "loss",
    [Trace_ELBO(3), TraceMeanField_ELBO(), TraceGraph_ELBO(), TraceEnum_ELBO(max_plate_nesting=0)],
    ids=lambda loss: type(loss).__name__,
)
def test_gradient_in_the_draws_under_vmap(loss):
    guide = guide_of(SPELLINGS["log normal"])
    binding = read(guide, Y)

    def pinned_loss(draw):
        return loss.loss(KEY, {}, vector_model, binding.pin(guide, [draw]), Y)

    draws = np.random.default_rng(0).normal(size=(2, 3))
    z = np.exp(draws)
    assert_allclose(jax.jit(jax.vmap(jax.grad(pinned_loss)))(draws), (z / 4 + 4 * (z - Y)) * z - 1)


# Refusals


class Tempered(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) / 2


def shared(y):
    sample("z", dist.Normal(loc(), scale()))
    sample("other", dist.Laplace(loc(), 1.0))


def penalised(y):
    sample("z", dist.Normal(loc(), scale()))
    numpyro.factor("penalty", jnp.sum(scale()))


def scanned(y):
    mean, spread = loc(()), scale(())
    scan(lambda carry, _: (carry, sample("z", dist.Normal(mean, spread))), 0.0, None, length=3)


def learnt_weight(y):
    with handlers.scale(scale=scale((), "weight")):
        sample("z", dist.Normal(loc(), scale()))


def normal(make_loc=loc, make_scale=scale, **options):
    return guide_of(lambda: dist.Normal(make_loc(), make_scale()), **options)


REFUSALS = [
    ("amortised", lambda y: sample("z", dist.Normal(loc() + 0 * y, scale()))),
    ("another draw", normal(lambda: loc() + sample("first", dist.Normal()))),
    ("mutable state", normal(lambda: loc() + numpyro.primitives.mutable("state", 0.0))),
    ("fixed loc", normal(lambda: np.zeros(3))),
    ("fixed scale", normal(loc, lambda: 1.0)),
    ("has 1 of the 3 entries of its scale", normal(loc, lambda: scale(()))),
    ("expanded", guide_of(lambda: dist.Normal(loc(), scale()).expand([2, 3]))),
    ("sets both", normal(free, lambda: jnp.exp(free()))),
    ("shares 'loc' with site 'other'", shared),
    ("shares 'scale' with site 'penalty'", penalised),
    ("only part of 'loc'", normal(lambda: loc(4)[:3])),
    ("several parameters", normal(lambda: loc() + free())),
    ("not one array", normal(lambda: param("tree", {"loc": np.zeros(3)})["loc"])),
    ("constraint on 'loc'", normal(lambda: scale(3, "loc"))),
    ("constraint on 'scale'", normal(loc, lambda: scale(constraint=constraints.interval(0, 2)))),
    ("constraint on 'scale'", normal(loc, lambda: scale(constraint=constraints.greater_than(0.5)))),
    (
        "constraint on 'matrix'",
        guide_of(
            lambda: dist.MultivariateNormal(loc(), scale_tril=matrix(constraints.corr_cholesky))
        ),
    ),
    ("not simply 'loc'", normal(lambda: loc()[::-1])),
    ("not simply 'loc'", normal(lambda: jnp.clip(loc(), -1e3, 1e3))),
    ("scale that is not", normal(loc, lambda: jnp.exp(scale()))),
    ("scale that is not", normal(loc, lambda: jnp.exp(jnp.minimum(free(), 10.0)))),
    ("scale that is not", normal(loc, lambda: jax.nn.softplus(free()) + 0.5)),
    ("scale that is not", normal(loc, lambda: jnp.abs(free()))),
    ("not simply 'loc'", local_guide(lambda i, y: dist.Normal(loc(7)[:3], scale(7)[i]))),
    ("has 3 of the 7 entries", local_guide(lambda i, y: dist.Normal(loc(), scale()))),
    ("sample_shape", normal(sample_shape=(2,))),
    ('"natgrad": False', normal(infer={"natgrad": False})),
    ("observed", handlers.condition(normal(), {"z": Y})),
    ("control flow", scanned),
    ("weight that depends on a parameter", learnt_weight),
    ("empty", normal(lambda: loc(0), lambda: scale(0))),
    ("not Gaussian", guide_of(lambda: dist.StudentT(4.0, loc(), scale()))),
    ("not Gaussian", guide_of(lambda: Tempered(loc(), scale()))),
    (
        "flow",
        guide_of(
            lambda: dist.TransformedDistribution(
                dist.Normal(loc(), scale()), transforms.AffineTransform(free(), 1.0)
            )
        ),
    ),
]


@pytest.mark.parametrize("reason, guide", REFUSALS, ids=[reason for reason, _ in REFUSALS])
def test_refusals(reason, guide):
    binding = read(guide, Y)
    assert all(name != "z" for sites in binding.sites for name, _ in sites)
    assert binding.reasons
    for text in binding.reasons.values():
        assert text.startswith("site 'z'") and reason in text


def test_a_site_that_another_depends_on_stays_bound():
    def guide():
        first = sample("first", dist.Normal(loc(), scale()))
        sample("second", dist.Normal(first + free(), 1.0))

    assert read(guide).natural == ("loc", "scale")


def test_excluded_model_and_unused_parameters():
    def guide():
        free()
        gaussian_guide(None)

    shapes = declared(guide) | shapes_of({"network": {"weights": np.ones(2)}})
    binding = read_guide(guide, shapes, (), {}, excluded={"scale": "frozen"})
    assert binding.natural == ("noise_loc", "noise_scale")
    assert binding.reasons == {
        "loc": "frozen",
        "scale": "frozen",
        "free": "no site of the guide uses it",
        "network": "a model parameter",
    }


# Where it is called from


def test_reading_inside_jit_and_vmap():
    guide = guide_of(SPELLINGS["exp"])
    shapes, bindings = declared(guide, Y), []

    def fit(y):
        def closure(amortise):
            def guide():
                sample("z", dist.Normal(loc() + 0 * y if amortise else loc(), jnp.exp(free())))

            return read_guide(guide, shapes, (), {})

        bindings.extend([read_guide(guide, shapes, (y,), {}), closure(False), closure(True)])

    with jax.checking_leaks():
        jax.jit(jax.vmap(fit))(np.ones((2, 3)))
    outside = read_guide(guide, shapes, (shapes_of(Y),), {})
    assert bindings[0] == outside and hash(bindings[0]) == hash(outside)
    assert bindings[1].natural == ("loc", "free")
    assert "data" in bindings[2].reasons["loc"]


def test_a_guide_that_needs_concrete_data():
    def guide(group):
        count = len(np.unique(group))
        sample("z", dist.Normal(loc(count), scale(count)))

    assert read(guide, np.array([0, 1, 1, 0])).sites == ((("z", 2),),)


@pytest.mark.parametrize("name", ["exp", "floor", "variance", "low rank"])
@pytest.mark.parametrize("x64", [False, True])
def test_float32_parameters(name, x64):
    with jax.enable_x64(x64):
        guide = guide_of(SPELLINGS[name])
        shapes = {
            k: jax.ShapeDtypeStruct(s.shape, "float32") for k, s in declared(guide, Y).items()
        }
        binding = read_guide(guide, shapes, (Y,), {})
        blocks = jax.eval_shape(binding.read, shapes)
        assert blocks[0].scale.dtype == ("float64" if x64 else "float32")
        assert shapes_of(jax.eval_shape(binding.write, blocks)) == shapes
