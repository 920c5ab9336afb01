"""`visuomotor rollout`: a policy's success in a suite, saved as it goes, with a report and videos."""

import collections
import re
import statistics
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np

from visuomotor.data.video_writing import write_video
from visuomotor.errors import UserError
from visuomotor.files import digest, read_json, write_json
from visuomotor.progress import progress
from visuomotor.report.page import Picture, Section, filmstrip, write_page
from visuomotor.report.table import Table
from visuomotor.settings import validate
from visuomotor.sim import libero, metaworld, rollouts
from visuomotor.sim.rollouts import Actor, Suite, Trial
from visuomotor.sim.settings import Rollout, with_tasks
from visuomotor.storage import PathLike, any_path

FORMAT_VERSION = 1
METRICS = ("success", "episodes")
_FRAMES_A_SECOND = 25
_MOST_SAVES = 1000  # Each rewrites every episode, so a larger evaluation is saved less often.


def rollout(policy: Actor, folder: PathLike, **settings: Any) -> dict[str, Any]:
    """Runs `visuomotor rollout` with its options as keywords, and returns what rollout.json holds."""
    return evaluate(policy, validate(Rollout, with_tasks(settings)), any_path(folder))


def evaluate(actor: Actor, settings: Rollout, root: Path) -> dict[str, Any]:
    """Into a folder under `root` that is named by the policy and the protocol, so that no other result is replaced."""
    suite = _suite(settings, actor.metadata)
    protocol = {key: getattr(settings, key) for key in ("suite", "seed", "perturb")}
    protocol |= {key: getattr(suite, key) for key in ("episodes", "max_steps", "replan")} | {
        "tasks": list(suite.groups)
    }
    policy = str(actor.metadata.get("policy") or uuid.uuid4().hex)  # Another's server may have changed its weights.
    name = "-".join([settings.suite, *{settings.perturb} - {"none"}, digest(policy, protocol)[:8]])
    folder, trials = root / name, [Trial(task, n) for task in suite.groups for n in range(suite.episodes)]
    results: dict[str, Any] = {"format_version": FORMAT_VERSION, "name": name, "policy": policy, "protocol": protocol}
    results["counts"] = {}
    saved = _saved(folder / "rollout.json")
    done = {Trial(one["task"], one["number"]): one for one in saved.get("episodes", [])}
    counts: Any = getattr(
        actor, "counts", collections.Counter()
    )  # Of what the policy has done so far, such as its plans.
    before = counts.copy()

    seen, videos = collections.Counter[str](), {}
    for trial in trials:
        seen[group := suite.groups[trial.task]] += 1
        if seen[group] <= settings.videos:
            videos[trial] = folder / "videos" / f"{re.sub(r'[^A-Za-z0-9_-]', '_', trial.task)[:200]}-{trial.number}.mp4"
    left = [trial for trial in trials if trial not in done or (trial in videos and not videos[trial].exists())]

    def counted() -> dict[str, int]:
        return dict(counts - before + collections.Counter(saved.get("counts")))

    def save() -> None:
        results["counts"] = counted()
        write_json(folder / "rollout.json", results | {"episodes": [done[one] for one in trials if one in done]})

    try:
        with progress(f"Rollouts in {settings.suite}", len(trials), "episodes", len(trials) - len(left)) as advance:
            for trial, success, steps, film in rollouts.run(actor, suite, left, videos.__contains__):
                if film:
                    write_video(videos[trial], film, _FRAMES_A_SECOND)
                done[trial], note = trial._asdict() | {"success": success, "steps": steps}, ""
                if len(done) % -(-len(trials) // _MOST_SAVES) == 0:
                    save()
                    note = f"success {np.mean([one['success'] for one in done.values()]):.0%}"
                advance(1, note)
    finally:
        if left and done:
            save()
    results |= _summary({trial: done[trial]["success"] for trial in trials}, suite, protocol)
    results["findings"] += [f"{name.replace('_', ' ').capitalize()}: {count:,}." for name, count in counted().items()]
    save()
    _write_report(folder, results, [_strip(path, done[trial]) for trial, path in videos.items()])
    return results | {"episodes": [done[trial] for trial in trials]}


def wilson(successes: int, episodes: int) -> list[float]:
    """The 95% interval. SciPy has it too, but takes a second to import."""
    z = statistics.NormalDist().inv_cdf(0.975)
    middle, reach = successes + z**2 / 2, z * (successes * (episodes - successes) / episodes + z**2 / 4) ** 0.5
    low, high = (middle - reach) / (episodes + z**2), (middle + reach) / (episodes + z**2)
    return [low if successes else 0.0, high if successes < episodes else 1.0]


def _suite(settings: Rollout, metadata: Mapping[str, Any]) -> Suite:
    if settings.suite == "metaworld":
        return metaworld.suite(settings, metadata)
    if settings.suite not in libero.SUITES:
        raise UserError(
            f"There is no suite named '{settings.suite}'. Choose from: metaworld, {', '.join(libero.SUITES)}."
        )
    return libero.suite(settings, metadata)


def _saved(path: Path) -> dict[str, Any]:
    if (saved := read_json(path) if path.exists() else {}).get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UserError(f"{path} has format {saved['format_version']}. Upgrade visuomotor, or choose another --output.")
    return saved


def _summary(outcomes: Mapping[Trial, bool], suite: Suite, protocol: Mapping[str, Any]) -> dict[str, Any]:
    groups = collections.defaultdict(list)
    for trial, success in outcomes.items():
        groups[suite.groups[trial.task]].append(success)
    groups["all"] = list(outcomes.values())
    rows = {name: {"success": sum(some) / len(some), "episodes": len(some)} for name, some in groups.items()}
    intervals = {name: {"success": wilson(sum(some), len(some))} for name, some in groups.items()}
    replanning = f"every {suite.replan} steps" if suite.replan else "after each whole chunk"
    findings = [
        "Success is {:.1%}, with a 95% Wilson interval from {:.1%} to {:.1%}.".format(
            rows["all"]["success"], *intervals["all"]["success"]
        ),
        f"Protocol: {suite.episodes} episode(s) of each of {len(suite.groups)} task(s), at most {suite.max_steps} "
        f"steps, replanning {replanning}, seed {protocol['seed']}, perturbation: {protocol['perturb']}.",
    ]
    return {"headline_metrics": list(METRICS), "rows": rows, "shown_intervals": intervals, "findings": findings}


def _strip(path: Path, episode: Mapping[str, Any]) -> Picture:
    with path.open("rb") as file, av.open(file) as video:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])  # type: ignore[union-attr]
    ending = f"{'solved' if episode['success'] else 'unsolved'} after {episode['steps']} steps"
    return filmstrip(frames[np.linspace(0, len(frames) - 1, 5).astype(int)], f"videos/{path.name}: {ending}")


def _write_report(folder: Path, results: Mapping[str, Any], strips: Sequence[Picture]) -> None:
    table = Table.from_rows(results["rows"], METRICS, results["shown_intervals"])
    sections = [Section("Summary", [*results["findings"], table]), *[Section("Videos", strips)] * bool(strips)]
    write_page(folder / "report.html", f"Rollouts in {results['protocol']['suite']}", sections)
