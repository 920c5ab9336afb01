"""Reading PyTorch's files without it. The parity suite reads ones that PyTorch wrote."""

import contextlib
import pickle
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import refusal
from tests.properties import quick
from visuomotor import UserError
from visuomotor.backbones.torch_file import open_state_dict

VALUES = np.arange(12, dtype=np.float32)


def state_dict(offset=1, shape=(2, 3), strides=(1, 4), more=""):
    """In pickle's text protocol."""
    sizes = "".join("(" + "".join(f"I{n}\n" for n in part) + "t" for part in (shape, strides))
    storage = "(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nI12\ntQ"
    return f"(Vw\nctorch._utils\n_rebuild_tensor_v2\n({storage}I{offset}\n{sizes}tR{more}d.".encode()


def write(path, data):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", data)
        archive.writestr("model/data/0", VALUES.tobytes())
    return path


def read(path):
    with open_state_dict(path) as readers:
        return {name: reader().tolist() for name, reader in readers.items()}


def test_a_view_of_a_storage(tmp_path):
    assert read(write(tmp_path / "a.ckpt", state_dict())) == {"w": [[1, 5, 9], [2, 6, 10]]}


@pytest.mark.parametrize(
    "data",
    [
        state_dict(offset=4),
        state_dict(offset=-1),
        state_dict(strides=(-4, 1)),
        state_dict(shape=(10**6, 10**6), strides=(0, 0)),
        b"Nr\xff\xff\xff\x7f.",
        pickle.dumps([1]),
    ],
)
def test_a_tensor_outside_its_storage_or_a_malformed_pickle_is_refused(tmp_path, data):
    with pytest.raises(UserError, match="not a whole file of PyTorch weights"):
        read(write(tmp_path / "a.ckpt", data))


def test_nothing_that_a_file_names_is_run(tmp_path, capsys):
    mark = tmp_path / "mark"
    assert list(read(write(tmp_path / "a.ckpt", state_dict(more=f"Vx\ncio\nopen\n(V{mark}\nVw\ntR")))) == ["w"]
    write(tmp_path / "b.ckpt", state_dict(more=f"Vx\ncos\nmkdir\n(V{mark}\ntR"))
    assert "asks to run os.mkdir" in refusal(capsys, ["import", "univla", tmp_path / "b.ckpt", tmp_path / "out"])
    assert "vq_action.codebook.weight is missing" in refusal(
        capsys, ["import", "univla", tmp_path / "a.ckpt", tmp_path / "out"]
    )
    assert "`visuomotor import` converts" in refusal(capsys, ["label", tmp_path / "a.ckpt", "--data", tmp_path])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.ckpt", "b.ckpt"]


@quick
@given(st.integers(0, len(state_dict())), st.integers(0, 4), st.binary(max_size=4))
def test_a_damaged_pickle_gives_tensors_or_a_message(tmp_path_factory, place, cut, noise):
    path = write(
        tmp_path_factory.getbasetemp() / "fuzzed.ckpt", state_dict()[:place] + noise + state_dict()[place + cut :]
    )
    with contextlib.suppress(UserError):
        assert all(np.size(tensor) <= 12 for tensor in read(path).values())
