"""The LAPA-style and UniVLA tokenizers, from the command to their codes, and runs side by side."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

import terra_jax
from terra_jax import findings
from terra_jax.baselines.config import CodebookConfig, UnivlaNetworkConfig
from terra_jax.baselines.quantizer import Quantizer
from terra_jax.baselines.univla import Univla
from tests.helpers import LAPA, UNIVLA, assert_trees_equal, refusal, train, train_arguments
from visuomotor import UserError, cli, open_dataset
from visuomotor.backbones.t5_import import find_t5
from visuomotor.backbones.text import TextEncoder
from visuomotor.config import ComputeConfig
from visuomotor.train.metrics import read_metrics
from visuomotor.train.run_folder import open_run

FIRST_STAGE = Univla(
    UnivlaNetworkConfig(16, 2, 2, 1), Quantizer(CodebookConfig("vq", 4, 3)), 4, 6, "float32", text_width=5
)


def clips_of(squares):
    dataset = open_dataset(squares)
    return np.stack([episode.frames("image", range(0, 13, 3)) for episode in dataset])


@pytest.mark.parametrize(("name", "entries", "dim"), [("lapa", 8, 32), ("univla", 16, 128)])
def test_codes_index_the_latents_and_depend_on_the_two_ends(request, squares, name, entries, dim):
    run, clips = request.getfixturevalue(name), clips_of(squares)
    tokenizer = terra_jax.load(run)
    codes, latents = tokenizer.codes(clips), tokenizer.encode(clips)
    assert (tokenizer.frames, tokenizer.codebook_size, tokenizer.strides) == (2, entries, {"squares": 12})
    assert (codes.shape, codes.dtype, latents.shape) == ((12, 4), np.int32, (12, 4, dim)) and len(np.unique(codes)) > 2
    np.testing.assert_array_equal(latents, np.asarray(tokenizer.weights.variables["codebook"])[codes])
    np.testing.assert_array_equal(tokenizer.codes(clips[:, ::4]), codes)
    assert tokenizer.codes(clips[:0]).shape == (0, 4)
    for bad in (clips[:, :3], clips / 255, clips[0], [clips[0], clips[1, :, :8]]):
        with pytest.raises(UserError, match=r"uint8 RGB of shape \[clips, 2 or 5, height, width, 3\]"):
            tokenizer.codes(bad)
    assert all(0 < row["codes_used"] <= 1 <= row["code_perplexity"] for row in read_metrics(run))


def test_a_baseline_resumes_to_the_same_bits(squares, finished, lapa, tmp_path, capsys):
    run = shutil.copytree(lapa, tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "pretrain" / "30")
    train(squares, run, **LAPA)
    assert_trees_equal(terra_jax.load(run).weights.variables, terra_jax.load(lapa).weights.variables)
    refused = refusal(capsys, train_arguments(squares, tmp_path / "other", **LAPA, init_from=finished))
    assert "system: 'terra' there, 'lapa' here" in refused
    with pytest.raises(UserError, match="continuous"):
        terra_jax.load(finished).codes(clips_of(squares))


def test_univlas_second_stage_inherits_a_frozen_codebook_and_the_queries(univla):
    run = open_run(univla)
    (first, first_state), (second, state) = map(run.model, run.spans)
    np.testing.assert_array_equal(state["irrelevant"], first["codebook"] + first_state["offset"])
    old, new = (params["network"] for params in (first, second))
    assert 0 < np.abs(old["queries_irrelevant"] - new["queries_irrelevant"]).max() < 0.05
    assert np.abs(old["from_patch"]["kernel"] - new["from_patch"]["kernel"]).max() > 0.2
    assert "from_text" in old and "from_text" not in new


def test_univla_starts_from_another_runs_second_stage(squares, univla, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("terra_jax.training.evaluate_run", lambda *_: {})
    monkeypatch.setattr("visuomotor.commands._print_results", lambda *_: None)
    settings = UNIVLA | {"steps": 0, "refine_steps": 20}
    assert "needs a first stage" in refusal(capsys, train_arguments(squares, tmp_path / "run", **settings))
    tuned = train(squares, tmp_path / "run", **settings, init_from=univla)
    old, new = (terra_jax.load(run).weights.variables["network"]["from_patch"]["kernel"] for run in (univla, tuned))
    assert 0 < np.abs(old - new).max() < 0.05

    shutil.rmtree(shutil.copytree(univla, tmp_path / "early") / "checkpoints" / "task")
    assert "still in UniVLA's first stage" in refusal(capsys, ["eval", tmp_path / "early"])


def test_padding_is_unseen_however_the_step_is_computed():
    rng = np.random.default_rng(0)
    params, state = jax.jit(FIRST_STAGE.init)(jax.random.key(0))
    features, text = rng.normal(size=(4, 2, 4, 6)), rng.normal(size=(4, 3, 5))
    mask = np.arange(3) < np.array([[1], [2], [3], [2]])

    def loss(model):
        def call(text):
            return model.loss(
                params, state, {"features": features, "text": text, "text_mask": mask}, jax.random.key(1)
            )[0]

        return jax.jit(jax.value_and_grad(call))(text)

    value, by_text = loss(FIRST_STAGE)
    assert (np.abs(by_text).sum(-1) > 0).tolist() == mask.tolist()
    thrifty = dataclasses.replace(FIRST_STAGE, compute=ComputeConfig(microbatches=2, remat=True, scan=True))
    assert float(loss(thrifty)[0]) == pytest.approx(float(value), rel=1e-5)


@pytest.mark.parametrize("name", ["lapa", "univla"])
def test_pairs_with_the_same_start_and_codes_decode_alike(request, name):
    weights, features = terra_jax.load(request.getfixturevalue(name)).weights, np.zeros((32, 2, 16, 32), np.float16)
    features[:, 1] = np.random.default_rng(0).normal(size=(16, 32)) + 0.002 * np.arange(32)[:, None, None]
    conditions = weights.encode(features).conditions
    distinct = [len(np.unique(x.round(4), axis=0)) for x in (conditions, weights.decode(features[:, 0], conditions))]
    assert distinct[0] == distinct[1] < 8


def test_a_text_is_encoded_alike_in_any_company(caplog):
    texts = ["", "open the drawer", "ouvre la fenêtre 🪟", *map(str, range(9)), "x" * 99]
    states, masks = TextEncoder(find_t5("random"), 24)(texts)
    alone = TextEncoder(find_t5("random"), 24)([texts[2], texts[2], texts[11]])
    np.testing.assert_array_equal(alone[0], states[[2, 2, 11]])
    assert np.isfinite(states).all() and masks[[0, 1, -1]].sum(1).tolist() == [0, 16, 24]
    assert caplog.text.count("are cut to text.tokens, 24") == 1


def test_a_collapsed_codebook_is_named(lapa):
    scored, tokenizers = json.loads((lapa / "eval.json").read_text()), {"latent": terra_jax.load(lapa)}
    assert "collapsed" not in " ".join(scored["findings"])
    scored["rows"]["latent"] |= {"codes_used": 0.25, "code_perplexity": 1.01}
    assert "codebook of latent has collapsed: it uses 2 of 8 entries" in findings.cautions(scored, tokenizers)[0]


def test_runs_side_by_side_score_as_they_do_alone(squares, finished, lapa, univla, tmp_path, capsys):
    exported = terra_jax.load(univla).export(tmp_path / "models" / "pca")
    odd = shutil.copytree(lapa, tmp_path / "<b>$a$")
    assert cli.main(["eval", *map(str, (odd, finished, exported)), "--output", str(tmp_path), "--grids"]) == 0
    rows = json.loads((tmp_path / "comparison.json").read_text())["rows"]
    for name, run in {"<b>$a$": lapa, "finished": finished, "models/pca": univla}.items():
        assert rows[name] == pytest.approx(json.loads((run / "eval.json").read_text())["rows"]["latent"], abs=2e-3)
    assert rows["grid_4x4"] == rows["pca"] != rows["grid_2x2"]
    page = (tmp_path / "comparison.html").read_text()
    assert "&lt;b&gt;$a$" in page and "<b>" not in page and "models/pca" in capsys.readouterr().out

    assert "cannot change 'seed'" in refusal(capsys, ["eval", lapa, "--config.seed=1"])
    assert "nuisance_drop" not in terra_jax.evaluate(odd, overrides={"distractor_clips": "0"})["rows"]["pca"]
    assert "named twice" in refusal(capsys, ["eval", lapa, lapa])
    with np.load(lapa / "episodes.npz") as stored:
        np.savez(odd / "episodes.npz", **dict(stored) | {"trained_ids": open_dataset(squares).ids})
    assert "have trained on the episodes" in refusal(capsys, ["eval", finished, odd, "--output", tmp_path])
