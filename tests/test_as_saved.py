"""Each reader on its files as Windows saves them, in a folder with spaces and accents, read-only, behind a link."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import robointer_jax
import terra_jax
from tests.helpers import snapshot, write_lerobot
from visuomotor import open_dataset
from visuomotor.backbones.chat import Chat
from visuomotor.backbones.pretrained import find_vlm
from visuomotor.train.metrics import read_metrics


def resaved(folder, parent):
    copy = shutil.copytree(folder, parent / "mes données (2)" / folder.name)
    for file in [*copy.rglob("*.json"), *copy.rglob("*.jsonl")]:
        if "checkpoints" not in file.parts:  # Those are Orbax's.
            file.write_text(file.read_text(encoding="utf-8") + "\n\n", encoding="utf-8-sig", newline="\r\n")
    for path in [*copy.rglob("*"), copy]:
        path.chmod(0o555)
    (link := parent / "raccourci é").symlink_to(copy.parent)
    return link / folder.name


def episodes(path):
    dataset = open_dataset(path)
    return [(one.instruction, one.actions, one.frames(dataset.camera, [3])) for one in dataset]


def annotations(path):
    return [(one.path, one.at(2).subtask) for one in robointer_jax.open_annotations(path)]


def questions(path):
    return [(item.id, item.prompt) for item in robointer_jax.read_vqa(path, split="train", form="llava")]


def run(path):
    return read_metrics(path), terra_jax.load(path).encode(np.zeros((1, 5, 8, 8, 3), np.uint8))


def vlm(path):
    return Chat(find_vlm(str(path)), 64).encode([(8, 8), "what is this?"]).ids


def stored(name):
    def unpacked(request, folder):
        shutil.unpack_archive(Path(__file__).parent / "stored" / "annotations_v1.zip", folder)
        return folder / name

    return unpacked


READERS = {
    "rlds": (lambda request, _: request.getfixturevalue("squares"), episodes),
    "lerobot_v2": (lambda _, folder: write_lerobot(folder, "v2.1", range(2)), episodes),
    "lerobot_v3": (lambda _, folder: write_lerobot(folder, "v3.0", range(2)), episodes),
    "released_annotations": (lambda request, _: request.getfixturevalue("annotated"), annotations),
    "own_annotations": (stored("notes"), annotations),
    "questions": (stored("questions"), questions),
    "run": (lambda request, _: request.getfixturevalue("finished"), run),
    "vlm": (lambda *_: find_vlm("random").folder, vlm),
}


@pytest.mark.parametrize("kind", READERS)
def test_the_result_is_the_clean_ones_and_nothing_is_written(kind, request, tmp_path):
    make, read = READERS[kind]
    clean = make(request, tmp_path / "clean")
    before = snapshot(saved := resaved(clean, tmp_path))
    expected = read(clean)
    assert len(expected)
    np.testing.assert_equal(read(saved), expected)
    assert snapshot(saved) == before
