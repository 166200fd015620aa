"""Sites that a model can integrate out by itself, such as a sparse GP's inducing values."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from numpyro.primitives import Messenger

from numpyro_natgrad.geometry import Block

# The entry of a guide site's `infer` that holds its `Term`.
TERM = "natgrad_term"
# The entry of the model site's message that holds q, during a fit.
GAUSSIAN = "natgrad_gaussian"


class Term(Protocol):
    @property
    def is_learnt(self) -> bool:
        """Whether the prior has parameters."""

    @property
    def obstacle(self) -> str | None:
        """Why q cannot follow the prior under the dual method."""

    def carry(self, q: Any, old: Mapping[str, Any], new: Mapping[str, Any]) -> Block:
        """q with the same sites under the new parameters."""


class Integrate(Messenger):
    """Hands each of these model sites its Gaussian. The site's value is then only q's mean."""

    def __init__(self, model: Callable[..., Any], gaussians: Mapping[str, Block]) -> None:
        super().__init__(model)
        self.gaussians = gaussians

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] in self.gaussians:
            msg[GAUSSIAN] = self.gaussians[msg["name"]]
