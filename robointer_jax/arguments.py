"""This package's subcommands and their arguments. commands.py does the work."""

import argparse
from collections.abc import Callable

from robointer_jax import commands
from robointer_jax.settings import Annotating, Asking, Imagining
from visuomotor.cli import add_fields

_SKIP = "leave out damaged episodes, and log them"


def add_commands(add: Callable[..., argparse.ArgumentParser]) -> None:
    annotate = add(commands.annotate)
    annotate.add_argument("data", metavar="PATH", help="a dataset")
    annotate.add_argument(
        "--workdir", required=True, metavar="DIR", help="for the annotations; it remembers the options"
    )
    annotate.add_argument("--no-review", action="store_false", dest="review", help="finish what is pending, and exit")
    annotate.add_argument("--port", type=int, default=0, help="of the review page (default: any that is free)")
    annotate.add_argument("--draft", metavar="MODEL", help="a VLM that first drafts the subtasks that are empty")
    annotate.add_argument("--skip-damaged", action="store_true", help=_SKIP)
    add_fields(annotate, Annotating, only_given=True)

    check = add(commands.annotations)
    _add_source(check)
    check.add_argument("--json", action="store_true", dest="as_json", help="print JSON")
    check.add_argument("--lerobot", metavar="FOLDER", help="write them with their episodes as a new LeRobot dataset")
    check.add_argument("--videos", metavar="FOLDER", help="write each episode's overlays beside its control video")
    check.add_argument("--episodes", type=int, default=0, metavar="N", help="take only the first N (default: all)")

    vqa = add(commands.vqa)
    _add_source(vqa)
    vqa.add_argument("--output", required=True, metavar="DIR", help="a new folder")
    vqa.add_argument("--no-images", action="store_false", dest="images", help="write only the JSON files")
    add_fields(vqa, Asking)

    model = "a planner's run or export, or a VLM's folder or hub name"
    score = add(commands.score)
    score.add_argument("questions", metavar="DIR", help="a benchmark's folder, or what `visuomotor vqa` wrote")
    score.add_argument("answers", metavar="FILE", help='JSON lines such as {"id": "...", "answer": "B"}')
    score.add_argument("--model", default="", help=f"{model}, which first writes the answers that FILE lacks")
    score.add_argument("--split", default="", help="such as train, bbox or testB (default: val, point or testA)")
    score.add_argument(
        "--form", default="", help="the coordinates: origin, llava or smart_resize (default: the model's, or origin)"
    )
    score.add_argument("--json", action="store_true", dest="as_json", help="print JSON")

    ask = add(commands.ask)
    ask.add_argument("model", metavar="MODEL", help=model)
    ask.add_argument("images", nargs="+", metavar="IMAGE", help="the answer is drawn on the last")
    ask.add_argument("question", metavar="QUESTION")
    ask.add_argument("--plan", action="store_true", help="take the question as an instruction, and write its plan")
    ask.add_argument("--output", metavar="FILE", help="a .png or .jpg for the picture (default: in the cache)")

    imagine = add(commands.imagine)
    imagine.add_argument("model", metavar="DIR", help="a world model's run folder or export")
    start = imagine.add_mutually_exclusive_group(required=True)
    start.add_argument("--data", metavar="PATH", help="a dataset, or annotations that name one")
    start.add_argument("--image", metavar="FILE", help="a picture of the present")
    imagine.add_argument("--output", required=True, metavar="FILE", help="an .mp4")
    add_fields(imagine, Imagining)


def _add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", help="an LMDB, a raw pickle, a LeRobot set, an annotate folder or a recording"
    )
    parser.add_argument("--data", metavar="PATH", help="the dataset with the frames, if PATH does not name it")
    parser.add_argument("--camera", default="", metavar="NAME", help="its annotated camera")
    parser.add_argument("--masks", metavar="FOLDER", help="with an .npz for each episode")
    parser.add_argument("--quality", metavar="FILE", help="the quality sheet")
    parser.add_argument("--idle", metavar="FILE", help="range_nop.json")
    parser.add_argument("--validation", metavar="FILE", help="a JSON list of the episodes to hold out")
    parser.add_argument("--skip-damaged", action="store_true", help=_SKIP)
