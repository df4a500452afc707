import pytest
from PIL import Image

from mmserve.api.bench.results import read_runs
from mmserve.api.cli import main
from support.mock_chat import mock_chat


@pytest.fixture
def mock():
    with mock_chat() as server:
        yield server


@pytest.fixture
def pictures(tmp_path):
    """A folder with one small picture."""
    (tmp_path / "pictures").mkdir()
    Image.new("RGB", (64, 48), "white").save(tmp_path / "pictures" / "white.png")
    return tmp_path / "pictures"


@pytest.fixture
def bench(tmp_path, pictures):
    """Runs the command, and returns the runs that it saved. `exits` is a part of its last words."""

    def run(*arguments, exits=None, dataset=pictures):
        file = tmp_path / "results.json"
        command = ["bench", *map(str, arguments), "--json", str(file)]
        command += ["--dataset", str(dataset)] if dataset else []
        if exits:
            with pytest.raises(SystemExit, match=exits):
                main(command)
        else:
            main(command)
        return read_runs(file) if file.exists() else None

    return run
