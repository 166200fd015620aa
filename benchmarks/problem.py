"""One case with one family of guides: what there is to reach, and how Adam does."""

import functools

import jax

from benchmarks.optimum import reference_for
from benchmarks.scoring import Scorer, pass_mark
from benchmarks.search import search_adam


class Problem:
    def __init__(self, case, family):
        self.case, self.family = case, family
        self.model, self.data = case.load()
        self.scorer = Scorer(self.model, self.data)
        self.reference = reference_for(case, self.scorer)
        self.mark = pass_mark(self.scorer.dim)

    @functools.cached_property
    def best_loss(self):
        """The loss that gaps are measured from.

        No low-rank optimum is known, so the better of the best diagonal Gaussian and of where
        Adam ends with the same guide stands in for it.
        """
        known = self.reference["best_loss"]
        if self.family == "lowrank":
            return min(known["diagonal"], self.adam.final_loss)
        return known[self.family]

    @functools.cached_property
    def adam(self):
        """The outcome of the search over Adam's settings."""
        arguments = self.case.name, self.model, self.data, self.family, self.scorer
        if self.family == "lowrank":
            with jax.enable_x64(True):
                return search_adam(*arguments)
        return search_adam(*arguments, target=self.best_loss + self.mark)
