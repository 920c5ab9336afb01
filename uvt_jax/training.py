"""From data paths and a tokenizer to a trained and evaluated VAE."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from uvt_jax.config import VaeConfig
from uvt_jax.evaluation import evaluate_run
from uvt_jax.inference import of_run
from uvt_jax.tasks import VaeTask
from visuomotor import cluster
from visuomotor.data.clips import ClipSource
from visuomotor.data.sampling import ClipSampler, clip_pools
from visuomotor.data.sources import Paths, open_sources
from visuomotor.errors import UserError
from visuomotor.policy.chunks import Chunks, action_width
from visuomotor.policy.labels import LatentActions, read_labels
from visuomotor.policy.targets import Batch, Params, latent_scaling
from visuomotor.presets import read_settings
from visuomotor.settings import differences, validate
from visuomotor.storage import PathLike, any_path, is_remote
from visuomotor.train.compilation import use_compilation_cache
from visuomotor.train.mesh import make_mesh
from visuomotor.train.outline import Outline
from visuomotor.train.run_folder import Run, Span
from visuomotor.train.start import checked_run, parent_run, writable_run
from visuomotor.train.trainer import Rows, Stage, train_stages


def train(config: ConfigDict | PathLike, data: Paths, workdir: PathLike) -> dict[str, Any]:
    """Builds what is missing, trains, evaluates, and returns what eval.json holds. Called again, it resumes."""
    settings, path = settings_of(config), any_path(workdir)
    with cluster.together(path):
        checked_run(path, settings)  # Before the tokenizer is loaded.
        with trained(settings, data, path, labels := LatentActions(settings.tokenizer)) as (run, sources):
            return evaluate_run(of_run(run), sources, labels)


def settings_of(config: ConfigDict | PathLike) -> VaeConfig:
    return validate(VaeConfig, read_settings(config))


def outlines(config: VaeConfig) -> list[Outline]:
    """For `visuomotor plan`, which has no data: a 7-d arm, and UniVLA's codes."""
    return [VaeTask(config.vae, (config.horizon, 7), (4,), 16).outline(config)]


@contextlib.contextmanager
def trained(
    config: VaeConfig, data: Paths, path: Path, labels: LatentActions
) -> Iterator[tuple[Run, Sequence[ClipSource]]]:
    """The finished run, still locked, and its sources."""
    before, mesh = checked_run(path, config), make_mesh(config.mesh, config.batch_size)
    sources = open_sources(data, config.data, 1, config.workers, before.record["inputs"]["data"] if before else None)
    if not any(source.dataset.action_dim for source in sources):
        raise UserError("No source has actions, and UVT's targets are made from them. Give a robot's dataset.")
    use_compilation_cache()
    task = VaeTask(config.vae, (config.horizon, action_width(sources)), labels.shape, labels.entries)
    inputs = {"tokenizer": labels.fingerprint, "chunk": list(task.chunk)}
    if parent := parent_run(config, before):
        _require_compatible(parent, config, inputs)
    with writable_run(path, config, sources, [Span("vae", 0, config.steps)], inputs, parent, labels.trained_ids) as run:
        chunks, splits = Chunks(sources, run.action_ranges(), config.horizon), run.splits()
        columns, pools = labels.columns(chunks, splits), clip_pools(sources, [split.train for split in splits])
        sampler = ClipSampler(pools, run.block(sources), config.batch_size, config.seed)

        def batch(n: int, rows: Rows) -> Batch:
            actions, mask = chunks(picks := sampler(n).take(rows))
            return {"actions": actions, "action_mask": mask, "label": read_labels(columns, picks)[0]}

        def prepare(params: Params, state: Params) -> tuple[Params, Params]:
            if parent:
                return jax.device_get(parent.model(parent.latest()[0]))
            sample = ClipSampler(pools, run.block(sources), 4096, config.seed)(0)
            return params, state | latent_scaling(read_labels(columns, sample)[0])

        train_stages(
            run, [Stage(run.spans[0], task.outline(config), batch, prepare, is_remote(columns[0].folder))], config, mesh
        )
        yield run, sources


def _require_compatible(parent: Run, config: VaeConfig, inputs: dict[str, Any]) -> None:
    def fixed(settings: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
        sizes = {f"vae.{key}": settings.get("vae", {}).get(key) for key in ("dim", "hidden")}
        return {"system": settings.get("system"), **sizes, **{key: inputs.get(key) for key in ("tokenizer", "chunk")}}

    if changes := differences(
        fixed(parent.record["config"], parent.record["inputs"]), fixed(dataclasses.asdict(config), inputs)
    ):
        raise UserError(f"The weights of init_from, {parent.path}, do not fit this run. Match its settings:{changes}")
