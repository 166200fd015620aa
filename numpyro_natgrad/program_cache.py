"""Find or build the compiled program for a call's data."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_natgrad.grouped import AutoHierarchicalNormal
from numpyro_natgrad.program import Program, Settings
from numpyro_natgrad.startup import Inputs, captured, set_up_guide
from numpyro_natgrad.startup.captures import reachable

MAX_PROGRAMS = 16


class ProgramCache:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._programs: dict[Hashable, Program | None] = {}  # None where building one failed
        self._grouped: list[AutoHierarchicalNormal] = []

    def get(
        self, rng_key: Array, args: tuple, kwargs: dict[str, Any], init_params: Mapping | None
    ) -> tuple[Program, Inputs]:
        """The program for these data, and the data in the form that it takes."""
        if not self._programs:
            self._set_up(rng_key, args, kwargs, init_params)
        model, guide = self._settings.model, self._settings.guide
        surroundings = captured(model), captured(guide), jax.config.jax_enable_x64
        # Traced data share one program. A model that needs concrete data gets one for each data
        # set, and so does one that might call pandas' or a list's own methods.
        traced = Inputs.of(args, kwargs)
        inputs = Inputs.constant(args, kwargs) if traced.converted else traced
        key = inputs.signature, surroundings
        if key not in self._programs:
            self._store(key, None)
            with suppress(Exception):  # If the form is not at fault, the other one meets it too.
                self._store(key, Program(self._settings, inputs))
        if (program := self._programs[key]) is not None:
            return program, inputs

        inputs = traced if traced.converted else Inputs.constant(args, kwargs)
        key = inputs.signature, surroundings
        program = self._programs.get(key) or Program(self._settings, inputs)
        self._store(key, program)
        return program, inputs

    def note_data(self, inputs: Inputs) -> None:
        """Tell any guide that runs the model which data are being fitted."""
        for guide in self._grouped:
            guide.note_data(inputs)

    def _set_up(
        self, rng_key: Array, args: tuple, kwargs: dict[str, Any], init_params: Mapping | None
    ) -> None:
        guide = self._settings.guide
        self._grouped = [g for g in reachable(guide) if isinstance(g, AutoHierarchicalNormal)]
        # Ones stand in for traced data, which hides how integers tie rows to groups.
        hidden = jax.tree.leaves(Inputs.constant(args, kwargs))
        misled = [g for g in self._grouped if hidden and g.prototype_trace is None]
        if any(jax.dtypes.issubdtype(leaf.dtype, np.integer) for leaf in hidden):
            for part in misled:
                part.refuse_unseen_groups()
        set_up_guide(guide, rng_key, args, kwargs, init_params)
        for part in misled:
            part.note_data(None)

    def _store(self, key: Hashable, program: Program | None) -> None:
        self._programs[key] = program
        if len(self._programs) > MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]
