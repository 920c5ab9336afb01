"""Runs on several sources: root folders, weights, subsets, and what `inspect` warns of."""

import collections
import dataclasses
import json
import re
import shutil

import numpy as np
import pytest

import terra_jax
from tests.helpers import (
    SHARED,
    moving_square,
    needs_shared,
    refusal,
    train,
    train_arguments,
    write_lerobot,
    write_videos,
)
from visuomotor import cli, write_rlds
from visuomotor.config import DataConfig, TrainConfig
from visuomotor.data import catalog
from visuomotor.data.sources import open_sources
from visuomotor.train.run_folder import open_run
from visuomotor.train.start import plan_data


def write_arm(path, seeds, steps=24):
    """In the layout of most Open X-Embodiment sources."""
    actions = {seed: np.random.default_rng(seed).normal(size=(steps, 7)).astype(np.float32) for seed in seeds}
    return write_rlds(path, [moving_square(seed, steps) | {"action": action} for seed, action in actions.items()])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("root")
    write_arm(folder / "austin_buds_dataset_converted_externally_to_rlds", range(8))
    write_arm(folder / "ucsd_kitchen_dataset_converted_externally_to_rlds", range(10, 18), steps=14)
    write_lerobot(folder / "lab" / "bench", "v3.0")
    write_videos(folder / "phone")
    shutil.copytree(folder / "lab" / "bench" / "meta", folder / "lab" / "never_fetched" / "meta")
    return folder


def shares(paths, **settings):
    config = TrainConfig(data=DataConfig(**settings))
    sources = open_sources(paths, config.data, 5)
    block = plan_data(sources, config, np.zeros(0, np.uint64))[1]["block"]
    return {source.dataset.name[:5]: count / sum(block) for source, count in zip(sources, block, strict=True)}


def test_shares(root, caplog):
    def exactly(**masses):
        return pytest.approx({name: mass / sum(masses.values()) for name, mass in masses.items()}, abs=1 / 1024)

    assert shares(root) == exactly(austi=12, bench=12, phone=12, ucsd_=2)  # Five episodes each, by their clips.
    assert "never_fetched has its files" in caplog.text
    assert shares(root, mixture="terra") == exactly(austi=24, ucsd_=2 * 14)  # Published weights, times frames.
    assert "27 of the 29 sources of terra are missing: fractal" in caplog.text
    assert shares(root, mixture="terra", weights={"ucsd_kitchen_dataset": 0, "phone": 3}) == {
        "austi": 0.25,
        "phone": 0.75,
    }
    assert shares(root, weights={"bench": 1, "ucsd_kitchen_dataset": 1}, balance=False) == {"bench": 0.5, "ucsd_": 0.5}
    assert shares([root / "phone", root / "lab" / "bench"], weights={"bench": 3}) == {"phone": 0.25, "bench": 0.75}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"data__mixture": "soup"}, "named mixtures are: terra, openvla"),
        ({"data__weights__phon": 1}, "data.weights has settings for 'phon'"),
        ({"data__weights__phone": -1}, "weight of 'phone' is negative"),
        ({"data__weights__phone": "nan"}, "finite"),
        ({"data__sources__bench__camra": "top"}, "Did you mean 'data.sources.bench.camera'?"),
        ({"data__stride": 7}, "None of the datasets has a clip"),
    ],
)
def test_bad_mixtures(root, tmp_path, capsys, settings, cause):
    assert cause in refusal(capsys, train_arguments(root, tmp_path / "run", **settings))


def test_a_run_on_rlds_lerobot_and_video_keeps_its_records(root, tmp_path, capsys, monkeypatch):
    own = {"data__sources__bench__translation": "action"}
    run = train(root, tmp_path / "run", **own)
    assert re.search(r"\nphone +video +video +3 +3 +5 +120 +60 +1 +31\.\d\d%", capsys.readouterr().err)
    results = json.loads((run / "eval.json").read_text())
    rows = {source["name"][:5]: source["rows"]["latent"] for source in results["sources"]}
    assert any("no reader can score phone" in line for line in results["findings"])
    assert "action_nmse" not in rows["phone"] and 0 < rows["phone"]["reconstruction_nmse"] < 2
    assert [rows["bench"][f"action_nmse_dim{dim}"] is None for dim in range(7)] == [False] * 2 + [True] * 5
    assert results["rows"]["latent"]["action_nmse"] == pytest.approx(
        np.mean([row["action_nmse"] for row in rows.values() if "action_nmse" in row])
    )

    # A later release may correct a record. A run that began with the old one keeps it.
    corrected = dataclasses.replace(catalog.RECORDS["austin_buds_dataset"], gripper_form="open", skip_first=2)
    monkeypatch.setitem(catalog.RECORDS, "austin_buds_dataset", corrected)
    moved = shutil.copytree(root, tmp_path / "moved")
    assert json.loads((train(moved, run, **own) / "eval.json").read_text()) == results
    assert terra_jax.evaluate(run, root) == results
    assert "weight: 1.0 there, 2.0 here" in refusal(
        capsys,
        train_arguments(root, run, **own, **{f"data__weights__{source['name']}": 2 for source in results["sources"]}),
    )
    assert "record.translation: 'action' there" in refusal(
        capsys, train_arguments(root, run, data__sources__bench__translation="action[0]")
    )


def test_a_run_on_a_subset_of_plain_video(tmp_path, capsys, monkeypatch, own_cache):
    videos = write_videos(tmp_path / "videos", range(12))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(100_000))
        assert re.search(
            "576 frames need 592.1 kB.*100.0 kB free.*max_clips",
            refusal(capsys, train_arguments(videos, tmp_path / "run")),
        )
    assert not list(own_cache.rglob("*.npy"))

    run = train(videos, tmp_path / "run", data__max_clips=36)
    [split], printed = open_run(run).splits(), capsys.readouterr()
    frames = 2 * 24 * len(split.episodes)
    assert (
        len(split.train) == 3 and f"{frames} frames to compute" in printed.err and "reconstruction_nmse" in printed.out
    )
    assert sum(len(np.load(part)) for part in own_cache.rglob("*.npy")) == frames


def warnings(capsys, path, *options):
    assert cli.main(["inspect", str(path), "--json", *map(str, options)]) == 0
    return " ".join(json.loads(capsys.readouterr().out)["warnings"])


def test_inspect_warns_of_what_spoils_a_run(squares, tmp_path, capsys):
    assert warnings(capsys, squares) == ""
    episodes = [moving_square(seed) | {"language_instruction": "<b>push</b>"} for seed in (0, 1, 2, 2)]
    for episode in episodes:
        pictures = episode["observation"]["image"]
        episode["observation"] |= {"capped": pictures // 64, "frozen": pictures[[0] * 24]}
        episode["action"][:, 1] = 0.5
    episodes[1]["action"][3, 0] = np.inf
    folder = write_rlds(tmp_path / "data", [*episodes, episodes[0]], episodes_per_shard=2)
    first, _, last = sorted(folder.glob("*.tfrecord*"))
    last.unlink()
    shutil.copy(first, folder / first.name.replace("train", "val").replace("00003", "00001"))
    said = warnings(capsys, folder, "--report", tmp_path / "page.html")
    for expected in [
        "capped is black in 6 of the 6",
        "frozen never changes in 6 of the 6",
        "1 action dimensions never change: [1]",
        "NaN or infinite in 2 episodes, the first being 1",
        "2 of the 2 validation and test episodes repeat training episodes",
        "1 episodes are copies",
        "1 of its 5 episodes are missing",
    ]:
        assert expected in said
    page = (tmp_path / "page.html").read_text()
    assert (page.count("data:image/jpeg"), page.count("data:image/svg")) == (18, 1) and "<b>" not in page
    assert "ends in .html" in refusal(capsys, ["inspect", folder, "--report", first])


def test_inspect_takes_a_root_and_data_settings(root, capsys):
    assert cli.main(["inspect", str(root), "--json", "--config.data.mixture=terra"]) == 0
    assert [one["record"] for one in json.loads(capsys.readouterr().out)["datasets"]] == [
        "austin_buds_dataset",
        "ucsd_kitchen_dataset",
    ]
    assert "Unknown config key 'steps'" in refusal(capsys, ["inspect", root, "--config.steps=3"])


@needs_shared
def test_terra_debug_trains_on_real_rlds_lerobot_and_video(tmp_path):
    data = [SHARED / "rlds" / "bridge_dataset", SHARED / "lerobot" / "gr1_sim_v20", SHARED / "droid_clips"]
    results = json.loads((train(data, tmp_path / "run", data__stride=2, refine_steps=0) / "eval.json").read_text())
    assert [source["name"] for source in results["sources"]] == [path.name for path in data]


def test_an_untidy_root_trains_nothing_held_out_and_says_what_it_leaves(root, tmp_path, caplog):
    shutil.copytree(root / "lab" / "bench", tmp_path / "bench")
    shutil.copytree(root / "lab" / "bench", tmp_path / "no_meta", ignore=shutil.ignore_patterns("meta"))
    shutil.copytree(root / "lab" / "bench", tmp_path / "half_meta", ignore=shutil.ignore_patterns("episodes"))
    (write_arm(tmp_path / "no_schema", range(1)) / "features.json").unlink()
    newest = shutil.copytree(version := write_arm(tmp_path / "arm", range(8)), version.with_name("2.0.0"))
    next(newest.glob("*.tfrecord*")).unlink()
    write_videos(tmp_path / "val", range(300, 308))
    write_videos(tmp_path, [400])
    assert shares(tmp_path) == {"arm": 0.5, "bench": 0.5}
    for said in ("val is named like a held-out", "no_meta looks like", "half_meta has no", "shards in", "1 videos lie"):
        assert said in caplog.text
    assert list(shares([tmp_path / "arm", tmp_path / "val"], weights={"val": 1})) == ["arm", "val"]


def test_of_two_copies_the_training_one_is_kept(tmp_path):
    shutil.copytree(write_videos(tmp_path / "videos" / "train"), tmp_path / "videos" / "test")
    [split] = plan_data(open_sources(tmp_path / "videos", DataConfig(), 5), TrainConfig(), np.zeros(0, np.uint64))[0]
    assert split.episodes.tolist() == list(range(8, 16))


def test_a_preprocessed_download_still_has_fmb_as_bgr(tmp_path):
    episode = moving_square(0) | {"action": np.zeros((24, 7), np.float32)}
    path = write_rlds(tmp_path / "fmb", [episode | {"observation": {"image_side_1": episode["observation"]["image"]}}])
    assert open_sources(path, DataConfig(pixels="preprocessed"), 5)[0].dataset.bgr_cameras == ["image_side_1"]
