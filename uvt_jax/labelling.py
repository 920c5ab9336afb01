"""Precomputed targets: u for every step, as a column for our policies and as parquet for others'."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from uvt_jax.config import NetworkConfig, VaeConfig
from uvt_jax.evaluation import evaluate_run
from uvt_jax.inference import Vae, load, of_run
from uvt_jax.tasks import UnifiedTarget
from uvt_jax.training import trained
from visuomotor import cluster, hosts
from visuomotor.data import labels as label_files
from visuomotor.data.clips import Picks
from visuomotor.data.columns import Column
from visuomotor.data.sources import Paths, identity
from visuomotor.data.splits import Split
from visuomotor.errors import UserError
from visuomotor.policy.chunks import Chunks
from visuomotor.policy.config import PolicyConfig
from visuomotor.policy.labels import LatentActions, TargetKind
from visuomotor.progress import progress
from visuomotor.storage import PathLike, any_path
from visuomotor.train.reopening import opened_with, sources_of

_SHARED_WITH_THE_POLICY = ("seed", "horizon", "tokenizer", "data", "workers", "mesh")


@dataclasses.dataclass(frozen=True)
class Targets:
    vae: Vae
    dynamics: LatentActions
    entries: int = 0

    @property
    def fingerprint(self) -> str:
        return self.vae.fingerprint

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.vae.config.vae.dim,)

    @property
    def decoder(self) -> int:
        return self.vae.config.vae.hidden

    @property
    def trained_ids(self) -> np.ndarray:
        return self.vae.run.trained_ids()

    @property
    def variables(self) -> dict[str, Any]:
        return {"decoder": jax.device_get(self.vae.params["action_decoder"])}

    def columns(self, chunks: Chunks, splits: Sequence[Split]) -> list[Column]:
        columns = []
        for number, dynamics in enumerate(self.dynamics.columns(chunks, splits)):
            source = chunks.sources[number]
            actions = {"record": identity([source])["source_0"]["record"], "scale": chunks.scales[number]}
            recipe = {"vae": self.fingerprint, "dynamics": dynamics.recipe, "actions": actions}
            columns.append(column := Column(dynamics.parts, recipe, self.shape, "float32"))
            compute = functools.partial(self._compute, chunks, number, dynamics)
            label_files.build_together(column, compute, f"Targets of {source.dataset.name}")
        return columns

    def _compute(
        self, chunks: Chunks, source: int, dynamics: Column, episodes: Int[np.ndarray, " n"]
    ) -> Iterator[np.ndarray]:
        part = int(dynamics.parts.locate(episodes[:1], np.zeros(1, int))[0, 0])
        keys, done = label_files.step_keys(dynamics.parts, part), 0
        picks = Picks(np.full(len(keys["step"]), source), keys["episode"], keys["step"])
        for labels in dynamics.stream(part):
            yield self.vae.encode(*chunks(picks.take(slice(done, done := done + len(labels)))), labels)


def for_policy(config: PolicyConfig, data: Paths, workdir: Path, action: int) -> Targets:
    """From the run in `target.vae`, or else from one that is trained now, inside the policy's run folder."""
    if config.target.vae:
        vae = load(config.target.vae)
        if (chunk := vae.run.record["inputs"]["chunk"]) != [config.horizon, action]:
            raise UserError(
                f"The VAE in {vae.run.path} takes chunks of the shape {chunk}, and this policy's are "
                f"{[config.horizon, action]}. Match its horizon, or leave target.vae empty to train one."
            )
        return Targets(vae, vae.tokenizer(config.tokenizer))
    shared = {key: getattr(config, key) for key in _SHARED_WITH_THE_POLICY}
    # Whatever devices can share the policy's batch can then share this one.
    batch_size = -(-VaeConfig.batch_size // config.batch_size) * config.batch_size
    # Until the KL has its weight, nothing holds u at unit scale.
    network = NetworkConfig(kl_warmup=min(NetworkConfig.kl_warmup, -(-config.target.vae_steps // 5)))
    own = VaeConfig(steps=config.target.vae_steps, batch_size=batch_size, vae=network, **shared)
    with trained(own, data, workdir / "vae", dynamics := LatentActions(config.tokenizer)) as (run, sources):
        vae = of_run(run)
        if not hosts.first((run.path / "report.html").exists):
            evaluate_run(vae, sources, dynamics)
        return Targets(vae, dynamics)


KIND = TargetKind(UnifiedTarget, for_policy, (32,))


def label(
    workdir: PathLike, data: Paths, output: PathLike | None = None, overrides: Mapping[str, Any] | None = None
) -> list[Path]:
    """Writes u for every step of the VAE's own datasets into parquet files, and returns them."""
    with cluster.together(path := any_path(workdir)):
        vae = of_run(opened_with(workdir, overrides, ["tokenizer"]))
        chunks = Chunks(sources_of(vae.run, vae.config.data, 1, data), vae.run.action_ranges(), vae.config.horizon)
        usable = [np.flatnonzero(source.clip_counts) for source in chunks.sources]
        columns = Targets(vae, vae.tokenizer()).columns(chunks, [Split(own, own[:0]) for own in usable])
        files = [any_path(output or path / "labels") / f"{source.dataset.name}.parquet" for source in chunks.sources]
        for file, column in zip(files, columns, strict=True):
            label_files.require_writable(file, column)
        for file, column, scale in zip(files, columns, chunks.scales, strict=True):
            about = {"system": vae.config.system, "step": vae.run.latest()[1], "action_range": scale._asdict()}
            with progress(f"Writing {file.name}", int(column.parts.steps.sum()), "steps") as advance:
                hosts.first(functools.partial(label_files.write_parquet, file, column, "targets", about, advance))
        return files
