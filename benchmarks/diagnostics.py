"""Check `diagnose`, linear response and `loo` against MCMC.

python -m benchmarks.diagnostics                   # loo against NUTS, on the built-in models
python -m benchmarks.diagnostics --cases FOLDER    # verdicts against the folder's MCMC moments
"""

import argparse
import warnings
from pathlib import Path

import arviz as az
import jax
import numpy as np
import numpyro
from numpyro.infer import MCMC, NUTS, init_to_value

from benchmarks.cases import find_cases
from benchmarks.guides import GUIDES
from numpyro_natgrad import NatGradSVI

LOO_CASES = ["prestige_linear", "pima_logistic", "quine_negative_binomial"]
DRAWS = 4000
# A fit is wrong if a mean is off by this many sds, or an sd by this factor.
WRONG_MEAN, WRONG_SD = 0.5, 1.5


def fit(model, data, family, key):
    svi = NatGradSVI(model, GUIDES[family](model))
    return svi, svi.run(key, 50_000, progress_bar=False, **data)


def errors(idata, reference):
    """The largest error of a mean, in sds, and the largest factor by which an sd is off."""
    draws = np.hstack([idata["posterior"][name].values.reshape(DRAWS, -1) for name in reference])
    mean, sd = (np.hstack([site[key] for site in reference.values()]) for key in ("mean", "sd"))
    return abs((draws.mean(0) - mean) / sd).max(), np.exp(abs(np.log(draws.std(0) / sd)).max())


def check_verdicts(cases, seeds):
    print("| case | guide | k | called good | mean error | sd factor | with linear response |")
    print("|---|---|---|---|---|---|---|")
    good, wrong, missed = (np.zeros((2, seeds), int) for _ in range(3))
    key = jax.random.key(0)
    for case in cases:
        if not (reference := (case.published_reference() or {}).get("mcmc")):
            continue
        model, data = case.load()
        for i, family in enumerate(("dense", "diagonal")):
            svi, result = fit(model, data, family, key)
            found = [svi.diagnose(jax.random.key(1 + s), result, **data) for s in range(seeds)]
            mean, sd = errors(svi.to_arviz(key, result, num_samples=DRAWS, **data), reference)
            is_good = np.array([diagnosis.good for diagnosis in found])
            is_wrong = mean >= WRONG_MEAN or sd >= WRONG_SD
            good[i] += is_good
            wrong[i] += is_wrong
            missed[i] += is_good & is_wrong
            response = ""
            if found[0].linear_response:
                options = {"num_samples": DRAWS, "correction": "linear_response"}
                response = (
                    f"{errors(svi.to_arviz(key, result, **options, **data), reference)[1]:.2f}"
                )
            print(
                f"| {case.name} | {family} | {found[0].pareto_k:.2f} | {is_good.sum()}/{seeds} | "
                f"{mean:.2f} | {sd:.2f} | {response} |",
                flush=True,
            )
    for i, family in enumerate(("dense", "diagonal")):
        print(f"{family}, by seed: good {good[i]}, wrong {wrong[i]}, wrong but good {missed[i]}")


def elpd(idata):
    loo = az.loo(idata)
    return (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo), loo.se


def check_loo(cases):
    print("| case | elpd | NUTS's elpd | its standard error |\n|---|---|---|---|")
    key = jax.random.key(0)
    for case in cases:
        model, data = case.load()
        svi, result = fit(model, data, "dense", key)
        ours = elpd(svi.to_arviz(key, result, **data))[0]
        start = init_to_value(values=svi.guide.median(result.params))
        kernel = NUTS(model, dense_mass=True, init_strategy=start)
        mcmc = MCMC(kernel, num_warmup=1000, num_samples=1000, progress_bar=False)
        mcmc.run(key, **data)
        theirs, error = elpd(az.from_numpyro(mcmc, log_likelihood=True))
        print(f"| {case.name} | {ours:.1f} | {theirs:.1f} | {error:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", type=Path, metavar="FOLDER", help="see benchmarks/README.md")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--seeds", type=int, default=5, help="keys for diagnose, on each fit")
    options = parser.parse_args()
    numpyro.enable_x64()
    warnings.simplefilter("ignore")
    if options.cases:
        check_verdicts(find_cases(options.cases, options.only), options.seeds)
    else:
        check_loo(find_cases(only=options.only or LOO_CASES))


if __name__ == "__main__":
    main()
