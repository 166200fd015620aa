"""One case with one family of guides: what there is to reach, and how Adam does."""

import functools

import jax
import numpy as np

from benchmarks.cache import cached
from benchmarks.guides import Gaussian
from benchmarks.lowest import lowest_losses
from benchmarks.optimum import best_losses
from benchmarks.scoring import Scorer, pass_mark
from benchmarks.search import BUDGET, EVERYDAY_BUDGET, search_adam


class Problem:
    def __init__(self, case, family):
        self.case, self.family = case, family
        self.model, self.data = case.load()
        self.scorer = Scorer(self.model, self.data)
        self.reference = case.published_reference() or {"best_loss": self._find_best_losses()}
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

    @property
    def target(self):
        """The highest loss that passes."""
        return self.best_loss + self.mark

    @functools.cached_property
    def adam(self):
        """The outcome of the search over Adam's settings."""
        arguments = self.case.name, self.model, self.data, self.family, self.scorer
        budget = EVERYDAY_BUDGET if self.case.is_everyday else BUDGET
        if self.family == "lowrank":
            with jax.enable_x64(True):
                return search_adam(*arguments, budget=budget)
        return search_adam(*arguments, self.target, budget)

    def _find_best_losses(self):
        scorer = self.scorer
        # One loss serves as a fingerprint of the model and its data.
        probe, _ = scorer.rough_loss(Gaussian(np.zeros(scorer.dim), np.full(scorer.dim, 1e-4)))
        name = f"{self.case.name}_{probe:.6g}"
        if not self.case.is_everyday:
            return cached(f"optimum/{name}", lambda: best_losses(scorer))
        found = cached(f"lowest/{name}", lambda: lowest_losses(self.model, self.data, scorer))
        return {family: min(losses.values()) for family, losses in found.items()}
