"""What the scores say, in sentences."""

from collections.abc import Mapping, Sequence
from typing import Any

from terra_jax.aggregate import gain_interval
from terra_jax.inference import LatentActionTokenizer
from terra_jax.metrics import CODE_PERPLEXITY, CODES_USED, NUISANCE_DROP
from visuomotor.backbones.hub import RANDOM
from visuomotor.data.clips import ClipSource

SCALE = "NMSE on held-out episodes: lower is better, and 1 is no better than guessing the mean."
_UNREADABLE = 0.95  # NMSE
_NEGLIGIBLE = 0.005
_COLLAPSED = 1.2  # Perplexity: about 95% of the clips have the same code in each position.

Scored = Mapping[str, Any]
Claim = tuple[str, str, str, str]  # The words, then the row that should be lower, its control and the metric.


def of_run(scored: Scored) -> list[str]:
    """The comparisons that say whether a tokenizer is any good."""
    questions = [
        ("The latent adds to the first frame", "first_frame_and_latent", "first_frame", "action_nmse"),
        ("It beats an untrained tokenizer", "latent", "untrained", "action_nmse"),
        ("It beats a PCA of the evidence", "latent", "pca", "action_nmse"),
        ("Refinement improved the latent", "latent", "stage1", "action_nmse"),
        ("Refinement improved far transport", "latent", "stage1", "transport_nmse_q4"),
    ]
    return [SCALE, *answers(scored, questions)]


def ranking(scored: Scored, names: Sequence[str]) -> list[str]:
    """The best tokenizer against each other one."""
    scores = {name: value for name in names if (value := scored["rows"][name].get("action_nmse")) is not None}
    best, *others = [*sorted(scores, key=scores.__getitem__), "pca"]
    return [
        SCALE,
        *answers(scored, [(f"{best} beats {one} on action NMSE", best, one, "action_nmse") for one in others]),
    ]


def answers(scored: Scored, claims: Sequence[Claim]) -> list[str]:
    """For the claims whose rows are present."""
    tables, lines = [source["rows"] for source in scored["sources"] if "pca" in source["rows"]], []
    for words, row, control, metric in claims:
        ours, theirs = (scored["rows"].get(name, {}).get(metric) for name in (row, control))
        if ours is not None and theirs is not None:
            interval = gain_interval(tables, row, control, metric) if len(tables) > 1 else None
            spread = "; over sources, the gain's 95% interval is {:.3f} to {:.3f}".format(*interval) if interval else ""
            verdict = "unclear" if interval and interval[0] < 0 < interval[1] else _verdict(ours, theirs, metric)
            lines.append(f"{words}: {verdict} ({ours:.3f} against {theirs:.3f}{spread}).")
    return lines


def _verdict(ours: float, theirs: float, metric: str) -> str:
    if abs(ours - theirs) < _NEGLIGIBLE:
        return "about the same"
    return (
        "no"
        if ours > theirs
        else "yes"
        if ours < 1 or metric == NUISANCE_DROP
        else "lower, but no better than the mean"
    )


def cautions(scored: Scored, tokenizers: Mapping[str, LatentActionTokenizer]) -> list[str]:
    rows, lines = scored["rows"], []
    for name, tokenizer in tokenizers.items():
        if name != "untrained" and (perplexity := rows[name].get(CODE_PERPLEXITY, _COLLAPSED)) < _COLLAPSED:
            used = rows[name][CODES_USED] * tokenizer.codebook_size
            lines.append(
                f"The codebook of {name} has collapsed: it uses {used:.0f} of {tokenizer.codebook_size} entries, at a "
                f"perplexity of {perplexity:.2f}. Train for longer, at a lower rate, or with codebook.method=fsq."
            )
        if not len(tokenizer.trained_ids):
            lines.append(f"What {name} was trained on is unknown, and may include the episodes that it is scored on.")
    if left_out := scored.get("left_out"):
        lines.append(f"Left out, since a tokenizer has trained on their held-out episodes: {', '.join(left_out)}.")
    if silent := [source["name"] for source in scored["sources"] if "pca" not in source["rows"]]:
        lines.append(f"Without actions, no reader can score {', '.join(silent)}. There, only reconstruction is scored.")
    if (rows.get("real_increments", {}).get("action_nmse") or 0) > _UNREADABLE:
        lines.append(
            "The transport reader can hardly read real clips, so its scores say little. Hold out more episodes."
        )
    if any(tokenizer.config.features.backbone == RANDOM for tokenizer in tokenizers.values()):
        lines.append("The backbone is random, so these figures only show that the pipeline runs.")
    return lines


def other_gaps(sources: Sequence[ClipSource], tokenizers: Mapping[str, LatentActionTokenizer]) -> list[str]:
    return [
        f"{name} was trained on gaps of {gap} steps in {source.dataset.name}, and is scored on gaps of {source.span}."
        for name, tokenizer in tokenizers.items()
        for source in sources
        if (gap := tokenizer.strides.get(source.dataset.name, 0) * (tokenizer.frames - 1)) not in (0, source.span)
    ]
