import functools
import gc

import pytest

# By default, Python would walk torch's and transformers' objects again and again.
gc.set_threshold(50_000)


def pytest_collection_finish():
    """The imported modules and the tests live to the end, so no collection need walk them."""
    gc.freeze()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(family) is the folder of a small seeded model, written once for all tests."""
    from support.checkpoints import make_checkpoint

    @functools.cache
    def build(family, published_layout=False):
        folder = tmp_path_factory.mktemp(family)
        return make_checkpoint(family, folder, published_layout=published_layout)

    return build


@pytest.fixture(scope="session")
def trained_head(checkpoint, tmp_path_factory):
    """A head trained on the small Qwen2-VL, so that its drafts are really accepted."""
    from mmserve.config import EngineOptions
    from mmserve.training.pipeline import train_head
    from support.training import TRAINING, write_requests

    folder = tmp_path_factory.mktemp("trained")
    data = write_requests(folder, 300)
    train_head(EngineOptions(str(checkpoint("qwen2_vl"))), TRAINING, data, folder / "head")
    return folder / "head"
