"""Take one task's times and peak memory. A task is `task(watch, model, data, **options)`."""

import contextlib
import io
import warnings

from benchmarks.clock import median_seconds, timed
from benchmarks.isolation import peak_bytes


class Watch:
    def __init__(self):
        self.cold = self.warm = self.memory = None
        self.fit = None  # a Gaussian or a loss, from a task that fits
        self.note = ""
        self._held = peak_bytes()

    def first(self, work):
        """Time `work()` as the first call, and return its result."""
        result, self.cold = timed(work)
        self.note_memory()
        return result

    def again(self, work):
        """Time `work()`, which has been compiled."""
        self.warm = median_seconds(lambda _: work(), repeats=3, patience=0.3)

    def both(self, work):
        result = self.first(work)
        self.again(work)
        return result

    def note_memory(self):
        self.memory = peak_bytes() - self._held


def watched(model, data, task, options):
    """Run `task` without its progress bars and warnings, and return its `Watch`."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        task(watch := Watch(), model, data, **options)
    return watch
