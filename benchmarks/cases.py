"""Find the cases: a built-in suite, or a folder with `cases.py` and `reference.json`."""

import functools
import json
import runpy
from dataclasses import dataclass
from pathlib import Path

from benchmarks import everyday_models, models

SUITES = {"regressions": models.MODELS, "everyday": everyday_models.MODELS}
BUILT_IN = models.MODELS | everyday_models.MODELS


@dataclass(frozen=True)
class Case:
    """A posterior, held by name so that it can be sent to another process."""

    name: str
    folder: Path | None = None

    @property
    def is_everyday(self):
        """Whether the posterior may have several modes or none, so that no optimum is known."""
        return self.folder is None and self.name in SUITES["everyday"]

    def load(self):
        """Return the model and its keyword arguments."""
        if self.folder is None:
            model, data = BUILT_IN[self.name]
            return model, data()
        return _models_in(self.folder)[self.name], {}

    def published_reference(self):
        """Return this case's entry in its folder's `reference.json`, or None if it has none."""
        if self.folder is None:
            return None
        return json.loads((self.folder / "reference.json").read_text()).get(self.name)


def find_cases(folder=None, only=None, suite="regressions"):
    """Return the folder's cases, or else the suite's; `only` picks some by name."""
    names = list(SUITES[suite] if folder is None else _models_in(folder))
    if unknown := [name for name in only or () if name not in names]:
        raise ValueError(f"No case named {', '.join(unknown)}. There are: {', '.join(names)}.")
    return [Case(name, folder) for name in only or names]


@functools.cache
def _models_in(folder):
    return runpy.run_path(str(folder / "cases.py"))["CASES"]
