import pytest

from support.harness import CHAIN, TREE
from support.heads import write_random_head


@pytest.fixture(scope="session")
def qwen(checkpoint):
    return checkpoint("qwen2_vl")


@pytest.fixture(scope="session")
def drafters(qwen, trained_head, tmp_path_factory):
    """The options of each way to draft for the small Qwen2-VL."""
    useless = write_random_head(qwen, tmp_path_factory.mktemp("useless"))
    eagle1 = write_random_head(qwen, tmp_path_factory.mktemp("eagle1"), "eagle1")
    return {
        "none": {},
        "chain": {"draft": trained_head, **CHAIN},
        "tree": {"draft": trained_head, **TREE},
        "measured": {"draft": trained_head},
        "ngram": {"draft": "ngram", **CHAIN},
        "useless": {"draft": useless, **TREE},
        "eagle1": {"draft": eagle1, **TREE},
    }
