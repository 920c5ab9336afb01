"""The notebooks, in a real kernel and at debug size."""

from pathlib import Path

import nbclient
import nbformat
import pytest

from tests import helpers
from visuomotor import load_config
from visuomotor.settings import flatten

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def dotted(settings):
    return {key.replace("__", "."): value for key, value in settings.items() if key != "preset"}


def parameters(name, folder):
    tokenizer = dict(flatten(load_config("terra/debug").to_dict()))
    if name == "latent_actions":
        return {"VIDEOS": str(helpers.write_videos(folder / "videos")), "SETTINGS": tokenizer}
    if name == "uvt_policy":
        return {"TOKENIZER": tokenizer, "POLICY": dotted(helpers.POLICY)}
    return {"RECORDING": "--tasks reach,push --episodes 4 --max-steps 20 --size 32", "SETTINGS": dotted(helpers.WORLD)}


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_it_runs_and_shows_pictures(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    [cell] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    cell.source += "".join(f"\n{name} = {value!r}" for name, value in parameters(path.stem, tmp_path).items())
    nbclient.execute(notebook, cwd=tmp_path, skip_cells_with_tag="install")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= 2
