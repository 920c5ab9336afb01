"""One function for each subcommand. Each imports what it needs, so that the others start quickly."""

import dataclasses
import json
import sys
from typing import Any

from robointer_jax.settings import Asking, Imagining
from visuomotor.errors import UserError
from visuomotor.report.table import Table
from visuomotor.settings import validate
from visuomotor.storage import any_path, local_path


def annotate(data: str, workdir: str, review: bool, port: int, draft: str | None, **settings: Any) -> None:
    """Annotate a dataset's episodes: propose clips, track what is clicked, and review it all in a browser."""
    from robointer_jax.annotate.project import open_project
    from robointer_jax.formats.folder import UNTRACKED

    with open_project(data, workdir, **settings) as project:
        if draft:
            from robointer_jax.annotate.drafting import draft_subtasks

            draft_subtasks(project, draft)
        if review:
            from robointer_jax.annotate import server

            server.review(project, port)
        else:
            project.measure()
    print(f"The annotations are in {project.folder.path}")
    if count := sum(len(one.untracked) for one in project.summaries.values() if one.verdict != "rejected"):
        print(UNTRACKED.format(count=count, folder=project.folder.path))


def annotations(as_json: bool, lerobot: str | None, videos: str | None, episodes: int, **source: Any) -> None:
    """Check annotations and show what they hold. Also writes them as LeRobot, or as videos."""
    from robointer_jax import summary
    from robointer_jax.opening import open_annotations

    if episodes < 0:
        raise UserError(f"--episodes cannot be {episodes}. Give a count.")
    opened = open_annotations(**source).first(episodes)
    if lerobot:
        from robointer_jax.formats.lerobot_writer import write_lerobot

        print(f"Wrote {write_lerobot(opened, lerobot)}")
    if videos:
        from robointer_jax.overlay import write_videos

        print(f"Wrote {write_videos(opened, videos)}")
    if not (lerobot or videos):
        found = summary.summarize(opened)
        print(json.dumps(found, indent=2) if as_json else summary.describe(found))
        if found["damaged"] and not opened.skip_damaged:
            raise UserError(f"Damaged episodes: {found['damaged']:,}. {found['faults'][0]}")


def vqa(output: str, images: bool, **arguments: Any) -> None:
    """Generate RoboInter-VQA's 29 tasks from annotations."""
    from robointer_jax.opening import open_annotations
    from robointer_jax.vqa.writer import write_vqa

    settings = {field.name: arguments.pop(field.name) for field in dataclasses.fields(Asking)}
    counts = write_vqa(open_annotations(**arguments), output, images, **settings)["questions"]
    print(Table.from_rows(counts, ("train", "val")).as_text(), f"\nWrote {any_path(output)}", sep="\n")


def score(questions: str, answers: str, split: str, form: str, model: str, as_json: bool) -> None:
    """Score answers, or a model, on RoboInter-VQA, Where2Place, RoboRefIt or RoboVQA."""
    from robointer_jax.vqa.examining import examine
    from robointer_jax.vqa.scoring import METRICS

    rows = examine(any_path(questions), any_path(answers), split, form, model)
    shown = [name for name in METRICS if any(name in row for row in rows.values())]
    print(json.dumps(rows, indent=2) if as_json else Table.from_rows(rows, shown).as_text())


def ask(model: str, images: list[str], question: str, plan: bool, output: str | None) -> None:
    """Ask a planner or a VLM about an image, and draw the answer on it."""
    from robointer_jax.planner import asking

    target = local_path(output) if output else None
    answer, picture = asking.ask(model, list(map(local_path, images)), question, plan, target)
    print(answer)
    print(f"Picture: {picture}", file=sys.stderr)


def imagine(model: str, data: str | None, image: str | None, output: str, **settings: Any) -> None:
    """Predict what follows an episode's step or an image, and write it as a video beside the truth and the control."""
    from robointer_jax.world import imagining

    imagining.imagine(model, data, image, target := local_path(output), validate(Imagining, settings))
    print(f"Wrote {target}")
