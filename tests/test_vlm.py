"""Prompts, generation and weights of the VLMs, on small random models. The parity suite has transformers' values."""

import json
import os

import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from tests import helpers, tiny_vlms
from tests.properties import quick
from visuomotor import UserError
from visuomotor.backbones import generation, stored
from visuomotor.backbones.chat import Chat, answer_targets, bucket
from visuomotor.backbones.pretrained import find_vlm, known_vlm
from visuomotor.backbones.speaker import Speaker, sizes_of
from visuomotor.nn.precision import matmul

RNG = np.random.default_rng(0)
WIDE, TALL = (RNG.integers(0, 256, (*size, 3), np.uint8) for size in ((60, 140), (90, 56)))
SHARDED = """import sys, jax, numpy as np
from visuomotor.backbones import pretrained, speaker, stored
read, sizes = stored.Stored.__getitem__, {}
def counted(self, index):
    part = read(self, index)
    sizes[self.name] = part.size / np.prod(self.whole)
    return part
stored.Stored.__getitem__ = counted
model = speaker.Speaker(pretrained.find_vlm(sys.argv[1]), 0, "float32")
print(sizes["model.layers.0.mlp.up_proj.weight"], ascii(model.answer([["Who?"]], 8)[0].text))"""


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_vlms.write_tiny(tmp_path_factory.mktemp("qwen"), "qwen")


@pytest.fixture(scope="module")
def speaker(qwen):
    return Speaker(find_vlm(str(qwen)), 0, "float32")


@quick
@given(
    st.lists(st.text() | st.sampled_from([*tiny_vlms.MARKS, "<|image_pad|>", "\0", "{{ 1 }}"]), max_size=4).map("".join)
)
def test_a_users_text_stays_text_and_only_the_answer_is_a_target(speaker, text):
    chat = speaker.chat
    row, plain = chat.encode([(56, 56), text], text), chat.encode([(56, 56), ""], "")
    assert row.ids[row.ids > 255].tolist() == plain.ids[plain.ids > 255].tolist()
    [targets] = answer_targets([row], row.answer + 3)
    assert chat.text(targets[targets >= 0].tolist()) == text and targets[-1] == chat.stop and (targets[:3] < 0).all()


@quick
@given(st.integers(1, 2**17))
def test_a_bucket_wastes_little(count):
    assert count <= bucket(count, 32) <= max(1.25 * count, count + 31) and bucket(bucket(count, 32), 32) == bucket(
        count, 32
    )


def test_cached_generation_equals_reading_it_all_again_whatever_shares_the_batch(speaker):
    questions = [[WIDE, "Where?"], [TALL, WIDE, "And here, where is it?"]]
    rows = [speaker.chat.encode(sizes_of(question)) for question in questions]
    batch = speaker.chat.batch(rows, [question[:-1] for question in questions])
    [said, _] = np.asarray(generation.generate(speaker.model, speaker.params, batch, -1, 10))
    alone = speaker.chat.batch([rows[0]._replace(ids=np.append(rows[0].ids, said))], [[WIDE]])
    logits = jax.jit(speaker.model.apply)({"params": speaker.params}, alone)
    assert logits[0, -11:-1].argmax(-1).tolist() == said.tolist() and len(set(said.tolist())) > 3


def test_one_row_through_bfloat16_weights():
    row, weights = RNG.normal(size=(1, 48)).astype(np.float32), jax.numpy.array(RNG.normal(size=(48, 5)), "bfloat16")
    assert helpers.relative_error(matmul(row, weights, "bfloat16"), row @ np.float64(weights)) < 1e-6


def test_prompts_of_any_length_compile_few_programs(speaker):
    before = generation._begin._cache_size()
    for length in range(1, 45):
        speaker.answer([["a" * length]], 2)
    assert generation._begin._cache_size() - before == 2
    assert len({bucket(length, 32) for length in range(1, 8193)}) == 28


def test_each_device_reads_only_its_shard_and_the_answer_is_the_same(qwen, speaker):
    flags = {"XLA_FLAGS": f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count=2"}
    share, _, text = helpers.python("-c", SHARDED, qwen, env=os.environ | flags).stdout.strip().partition(" ")
    assert float(share) == 0.5 and text == ascii(speaker.answer([["Who?"]], 8)[0].text)


@pytest.mark.parametrize("name", tiny_vlms.FAMILIES)
def test_written_tensors_are_those_that_were_read(tmp_path, name):
    vlm = find_vlm(str(tiny_vlms.write_tiny(tmp_path / "source", name)))
    stored.write_tensors(tmp_path, vlm.family.layout(vlm.shape), vlm.weights(), np.float32)
    helpers.assert_trees_equal(
        *(safetensors.numpy.load_file(one / "model.safetensors") for one in (tmp_path, vlm.folder))
    )


def test_the_published_sizes():
    for name, count in {
        "Qwen/Qwen2.5-VL-3B-Instruct": 3_754_622_976,
        "Qwen/Qwen2.5-VL-7B-Instruct": 8_292_166_656,
    }.items():
        family, shape = known_vlm(name)
        assert sum(map(np.prod, stored.tensor_shapes(family.layout(shape)).values())) == count


def test_faults_are_refused_by_name(tmp_path, speaker):
    with pytest.raises(UserError, match=r"'long.*' has 40,019 tokens, and there is room for 32,760"):
        speaker.answer([["long" * 10_000]], 8)
    vlm = find_vlm(str(folder := tiny_vlms.write_tiny(tmp_path, "qwen")))
    with pytest.raises(UserError, match="multiple of 28"):
        Chat(vlm, 100)
    tensors = safetensors.numpy.load_file(file := folder / "model.safetensors")
    tensors["extra"] = tensors.pop("visual.blocks.1.attn.qkv.bias")
    safetensors.numpy.save_file(tensors, file)
    with pytest.raises(UserError, match=r"visual\.blocks\.1\.attn\.qkv\.bias is missing; extra is unexpected"):
        vlm.weights()
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(UserError, match="chat template"):
        Chat(vlm)
    for change, fault in (
        ({"model_type": "qwen3_vl"}, "'qwen3_vl' model"),
        ({"rope_scaling": {"type": "yarn"}}, "unscaled"),
    ):
        (folder / "config.json").write_text(json.dumps(tiny_vlms.QWEN | change))
        with pytest.raises(UserError, match=fault):
            find_vlm(str(folder))
