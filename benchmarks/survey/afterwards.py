"""Tasks that use a fit. Each first fits the model, off the clock but within its peak memory."""

from numpyro.infer import Predictive, log_likelihood
from numpyro.infer.importance import psis_diagnostic

from benchmarks.survey.fitting import KEY, MOST_STEPS, build
from numpyro_natgrad.posterior.importance import NUM_DRAWS

DRAWS = 1000


def to_arviz(watch, model, data):
    import arviz  # noqa: F401, off the clock

    svi, result = _fitted(model, data)
    watch.both(lambda: svi.to_arviz(KEY(), result, num_samples=DRAWS, **data))


def predictive(watch, model, data):
    """The same groups from NumPyro's own tools."""
    import arviz

    svi, result = _fitted(model, data)

    def export():
        draws = svi.guide.sample_posterior(KEY(), result.params, sample_shape=(DRAWS,))
        groups = {
            "posterior": draws,
            "posterior_predictive": Predictive(model, draws)(KEY(), **data | {"y": None}),
            "log_likelihood": log_likelihood(model, draws, **data),
        }
        groups = {
            group: {name: value[None] for name, value in sites.items()}
            for group, sites in groups.items()
        }
        is_old = arviz.__version__.startswith("0.")
        return arviz.from_dict(**groups) if is_old else arviz.from_dict(groups)

    watch.both(export)


def diagnose(watch, model, data, family="dense"):
    svi, result = _fitted(model, data, family)
    watch.note = f"k = {watch.both(lambda: svi.diagnose(KEY(), result, **data)).pareto_k:.2f}"


def pareto_k(watch, model, data):
    svi, result = _fitted(model, data)
    call = KEY(), result.params, model, svi.guide
    watch.note = (
        f"k = {watch.both(lambda: psis_diagnostic(*call, num_particles=NUM_DRAWS, **data)):.2f}"
    )


def _fitted(model, data, family="dense"):
    svi = build(model, family)
    return svi, svi.run(KEY(), MOST_STEPS, progress_bar=False, **data)
