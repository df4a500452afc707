from contextlib import closing

import pytest

from support.two_ranks import TwoRanks


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    with closing(TwoRanks(tmp_path_factory.mktemp("ranks"))) as ranks:
        yield ranks
