"""A trained VAE."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Float32, Shaped

from uvt_jax import vae
from uvt_jax.config import VaeConfig
from uvt_jax.tasks import dynamics_of
from visuomotor.errors import UserError
from visuomotor.files import digest
from visuomotor.nn.calls import in_calls
from visuomotor.policy.labels import LatentActions
from visuomotor.settings import validate
from visuomotor.storage import PathLike
from visuomotor.train.run_folder import Run, open_run

_ROWS_PER_CALL = 256


@jax.jit
def _encode(params: vae.Params, state: vae.Params, actions: Any, mask: Any, labels: Any) -> Any:
    return vae.encode(params, actions, mask, dynamics_of(state, labels))


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Vae:
    run: Run
    config: VaeConfig
    params: vae.Params  # For the plain functions.
    state: vae.Params

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(*(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves((self.params, self.state))))

    def encode(
        self,
        actions: Float[np.ndarray, "chunks horizon action"],
        mask: Bool[np.ndarray, "chunks horizon action"],
        labels: Shaped[np.ndarray, "chunks ..."],
    ) -> Float32[np.ndarray, "chunks dim"]:
        """From normalised chunks, and the tokenizer's codes or latents as it gives them."""
        return in_calls(functools.partial(_encode, self.params, self.state), _ROWS_PER_CALL, actions, mask, labels)

    def tokenizer(self, name: str = "") -> LatentActions:
        """The one that it was trained on, from where it lay then or from `name`."""
        name = name or self.config.tokenizer
        try:
            labels = LatentActions(name)
        except UserError as error:
            raise UserError(f"{error} If the VAE's tokenizer has moved, give it with --config.tokenizer.") from error
        if labels.fingerprint != self.run.record["inputs"]["tokenizer"]:
            raise UserError(f"The VAE in {self.run.path} was trained on another tokenizer than {name} now holds.")
        return labels


def load(workdir: PathLike) -> Vae:
    return of_run(open_run(workdir))


def of_run(run: Run) -> Vae:
    if (system := run.record["config"].get("system")) != VaeConfig.system:
        raise UserError(f"{run.path} is a run of {system}, not of UVT's VAE. Train one with the preset uvt/vae.")
    run = run.pinned()
    return Vae(run, validate(VaeConfig, run.record["config"]), *run.model(run.latest()[0]))
