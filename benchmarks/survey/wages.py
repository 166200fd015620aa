"""The survey's one problem, at any number of rows.

AER::CPSSW8: hourly earnings in the 2008 Current Population Survey (Stock and Watson, 2007).
"""

from dataclasses import dataclass

import numpy as np
import numpyro
import numpyro.distributions as dist

from benchmarks.models import columns, linear_predictor, read_table

YOUNGEST, NUM_AGES = 21, 44


def bayesian(x, age, y):
    _regression(x, age, y, numpyro.sample("age_sd", dist.HalfNormal(1.0)))


def learnt_prior(x, age, y):
    """The two methods differ only where a prior has a parameter."""
    _regression(x, age, y, numpyro.param("age_sd", 1.0, constraint=dist.constraints.positive))


def _regression(x, age, y, age_sd):
    with numpyro.plate("ages", NUM_AGES):
        effects = numpyro.sample("effects", dist.Normal(0.0, age_sd))
    mean = linear_predictor(x, 1.0) + effects[age]
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(mean, noise), obs=y)


@dataclass(frozen=True)
class Wages:
    """A case, as in `benchmarks.cases`."""

    rows: int
    is_learnt: bool = False
    is_everyday = True

    @property
    def name(self):
        return f"wages_{self.rows}"

    def load(self):
        table = read_table("AER", "CPSSW8").sample(self.rows, random_state=0)
        table = table.assign(woman=table["gender"] == "female")
        return learnt_prior if self.is_learnt else bayesian, {
            "x": columns(table, "education", "woman"),
            "age": table["age"].to_numpy(int) - YOUNGEST,
            "y": np.log(table["earnings"].to_numpy(float)),
        }

    def published_reference(self):
        return None
