"""The progress bar."""

import sys
import time
from typing import Self

from tqdm import tqdm

from numpyro_natgrad.core.iteration import Progress

# A run that is over sooner prints one line instead: a bar would cost as much as its steps.
SECONDS_BEFORE_BAR = 0.1


class ProgressBar:
    def __init__(self, total: int, is_shown: bool) -> None:
        self._total, self._is_shown = total, is_shown
        self._started = time.perf_counter()
        self._bar: tqdm | None = None
        self._line = ""

    def show(self, done: int, loss: float, progress: Progress) -> None:
        if not self._is_shown:
            return
        status = (
            f"loss {float(loss):.4f}, step size {float(progress.step_size):.2g}, "
            f"estimated gap {float(progress.gap):.2g}"
        )
        self._line = f"{done}/{self._total} steps [{status}]\n"
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(done - self._bar.n)
        elif time.perf_counter() - self._started > SECONDS_BEFORE_BAR:
            self._bar = tqdm(total=self._total, initial=done, postfix=status)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.total = self._bar.n  # a run that stops by itself is complete
            self._bar.close()
        else:
            sys.stderr.write(self._line)
