"""Shows several tokenizers the same held-out clips, computing each kind of features once."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from terra_jax import aggregate, protocol
from terra_jax.inference import LatentActionTokenizer
from terra_jax.interface import Encoding
from terra_jax.metrics import SEVERITIES, Rows
from terra_jax.protocol import HeldOut, Sight
from terra_jax.systems import AnyConfig, read_config
from visuomotor import hosts
from visuomotor.backbones.extractor import FeatureExtractor
from visuomotor.backbones.features import ClipFeatures, LiveFeatures, features_at_hand
from visuomotor.data.clips import ClipSource, Picks
from visuomotor.data.distractor import Film, distract, load_film
from visuomotor.data.sampling import ClipPool
from visuomotor.data.splits import FEWEST_HELD_OUT, Split
from visuomotor.errors import UserError
from visuomotor.progress import progress
from visuomotor.train.run_folder import Run

_PCA_CLIPS = 1536
_PROBES_PER_RUN = 4

# Pictures for a report, from the sources, the scored clips and their encodings.
Illustrate = Callable[[Sequence[ClipSource], Picks, Mapping[str, Encoding]], Any]


class Kind(NamedTuple):
    """Tokenizers of one kind take the same features."""

    backbone: tuple[str, int, str]  # Its fingerprint, image size and dtype.
    grid: int
    frames: int


def _kind(tokenizer: LatentActionTokenizer) -> Kind:
    features, dtype = tokenizer.config.features, tokenizer.config.dtype
    return Kind((tokenizer.backbone_fingerprint, features.image_size, dtype), features.grid, tokenizer.frames)


@dataclasses.dataclass(frozen=True)
class Scoring:
    """On the sources and held-out episodes of `run`, less any that one of the tokenizers has trained on."""

    run: Run
    sources: Sequence[ClipSource]
    tokenizers: Mapping[str, LatentActionTokenizer]
    grids: bool = False

    def results(self, illustrate: Illustrate = lambda *_: None) -> tuple[dict[str, Any], Sequence[Any]]:
        """The averages, their intervals and each source's own rows; and each one's pictures. Hosts share sources."""
        seen = np.concatenate([tokenizer.trained_ids for tokenizer in self.tokenizers.values()])
        pools = [
            ClipPool(number, source, split.held_out[~np.isin(source.dataset.ids[split.held_out], seen)])
            for number, (source, split) in enumerate(zip(self.sources, self._splits, strict=True))
        ]
        spoilt = [
            pool for pool in pools if len(pool.episodes) < FEWEST_HELD_OUT <= len(self._splits[pool.number].held_out)
        ]
        if not (pools := [pool for pool in pools if len(pool.episodes) >= FEWEST_HELD_OUT]):
            raise UserError(
                f"The other tokenizers have trained on the episodes that {self.run.path} held out. Train them all with "
                "the same data.fold and data.held_out_fraction."
            )

        film = load_film(self._settings.distractor_video)  # On every host, since they index a video together.

        def score(pool: ClipPool) -> tuple[dict[str, Any], Any]:
            picks = pool.spread(self._settings.eval_clips)
            rows, encodings = self._score(pool.number, picks, film)
            counts = {"held_out_episodes": len(np.unique(picks.episode)), "held_out_clips": len(picks.episode)}
            advance()
            name = self.sources[pool.number].dataset.name
            return {"name": name, **counts, "rows": rows}, illustrate(self.sources, picks, encodings)

        with progress("Evaluating", len(hosts.mine(pools)), "sources") as advance:
            scored, pictures = zip(*hosts.divided(score, pools), strict=True)
        tables = [source["rows"] for source in scored]
        averages = {"rows": aggregate.macro_average(tables), "intervals": aggregate.intervals(tables)}
        left_out = [self.sources[pool.number].dataset.name for pool in spoilt]
        return averages | {"sources": list(scored)} | ({"left_out": left_out} if left_out else {}), pictures

    def _score(self, number: int, picks: Picks, film: Film) -> tuple[Rows, dict[str, Encoding]]:
        source, scale = self.sources[number], self.run.action_ranges()[number]
        actions = scale.normalize(source.actions(picks))
        probes, anchors = probe_picks(source, picks, self._settings.distractor_clips if actions.shape[-1] else 0)
        probe_actions = scale.normalize(source.actions(probes)) if len(anchors) else actions[:0]
        held_out = HeldOut(actions, source.dataset.ids[picks.episode], probe_actions, anchors)

        distracted = self._distracted(probes, film) if len(anchors) else {}

        def sight(kind: Kind) -> Sight:
            clean = self._features[kind].clean
            return Sight(clean(picks), [clean(probes), *distracted[kind]] if distracted else [])

        training = ClipPool(number, source, self._splits[number].train).spread(
            min(self._settings.eval_clips, _PCA_CLIPS)
        )
        groups = [(sight(kind), {n: one.weights for n, one in own.items()}) for kind, own in self._groups.items()]
        rows, encodings = protocol.score_source(held_out, groups, self._features[self._first].clean(training))
        rows = {name: rows[name] for name in ("first_frame", "pca", *self.tokenizers, *rows) if name in rows}
        if self.grids and actions.shape[-1]:
            rows |= _grid_study(
                held_out, sight(self._finest), self._features[self._finest].clean(training), self._finest
            )
        return rows, encodings

    def _distracted(self, probes: Picks, film: Film) -> dict[Kind, list[np.ndarray]]:
        """For each severity above 0. A backbone sees each frame once, whatever grids its tokenizers take."""
        found: dict[Kind, list[np.ndarray]] = {kind: [] for kind in self._features}
        for backbone, extractor in self._extractors.items():
            kinds = [kind for kind in found if kind.backbone == backbone]
            grid = kinds[0].grid if len({kind.grid for kind in kinds}) == 1 else extractor.patches
            frames = max(kind.frames for kind in kinds)
            for severity in SEVERITIES[1:]:
                alter = functools.partial(distract, film, severity)
                features = LiveFeatures(self._reframed(frames), extractor.at_grid(grid), alter).clean(probes)
                for kind in kinds:
                    found[kind].append(protocol.pooled(features[:, :: (frames - 1) // (kind.frames - 1)], kind.grid))
        return found

    def _reframed(self, frames: int) -> list[ClipSource]:
        """The same spans of steps, seen through another number of frames."""
        if odd := [source for source in self.sources if source.span % (frames - 1)]:
            raise UserError(
                f"The clips of {self.run.path} span {odd[0].span} steps of {odd[0].dataset.name}, which TERRA's "
                f"{frames} frames cannot divide. Name a TERRA run first."
            )
        return [dataclasses.replace(one, stride=one.span // (frames - 1), frames=frames) for one in self.sources]

    @functools.cached_property
    def _groups(self) -> dict[Kind, dict[str, LatentActionTokenizer]]:
        """The controls see what the first does, so it is one with the most frames."""
        groups: dict[Kind, dict[str, LatentActionTokenizer]] = {}
        for name, tokenizer in sorted(self.tokenizers.items(), key=lambda item: -item[1].frames):
            groups.setdefault(_kind(tokenizer), {})[name] = tokenizer
        return groups

    @functools.cached_property
    def _extractors(self) -> dict[tuple[str, int, str], FeatureExtractor]:
        owners = {kind.backbone: next(iter(own.values())) for kind, own in self._groups.items()}
        return {backbone: tokenizer.extractor for backbone, tokenizer in owners.items()}

    @functools.cached_property
    def _features(self) -> dict[Kind, ClipFeatures]:
        return {
            kind: features_at_hand(
                self._reframed(kind.frames),
                self._splits,
                self._extractors[kind.backbone].at_grid(kind.grid),
                kind.backbone[0],
            )
            for kind in [*self._groups, *[self._finest] * self.grids]
        }

    @property
    def _first(self) -> Kind:
        return next(iter(self._groups))

    @property
    def _finest(self) -> Kind:
        return self._first._replace(grid=self._extractors[self._first.backbone].patches)

    @functools.cached_property
    def _splits(self) -> list[Split]:
        return self.run.splits()

    @functools.cached_property
    def _settings(self) -> AnyConfig:
        return read_config(self.run.record["config"])


def probe_picks(source: ClipSource, picks: Picks, most: int) -> tuple[Picks, np.ndarray]:
    """About `most` clips for the distractor, in short runs that share frames; and for each, a pick of its episode."""
    count = min(-(-most // _PROBES_PER_RUN), len(picks.start))
    anchors = np.repeat(np.arange(count) * len(picks.start) // max(count, 1), _PROBES_PER_RUN)
    episodes, apart = picks.episode[anchors], max(source.span // 4, 1)
    turns = (picks.start[anchors] - source.windows.first[episodes]) // apart + np.tile(range(_PROBES_PER_RUN), count)
    fits = np.flatnonzero(turns * apart < source.clip_counts[episodes])
    kept = fits[np.unique(np.stack([episodes[fits], turns[fits]]), axis=1, return_index=True)[1]]
    starts = source.windows.first[episodes] + turns * apart
    return Picks(picks.source[anchors], episodes, starts).take(kept), anchors[kept]


def _grid_study(held_out: HeldOut, sight: Sight, training: np.ndarray, finest: Kind) -> Rows:
    """The PCA control on all patches, and on ever fewer cells."""
    grids = [finest.grid // 2**halvings for halvings in range(finest.grid.bit_length() - 1)]
    return {f"grid_{grid}x{grid}": protocol.pca_scores(held_out, sight, training, grid) for grid in grids}
