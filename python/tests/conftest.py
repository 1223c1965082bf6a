import os

import pytest

from rig import Rank

os.environ.update(GLOO_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo", OMP_NUM_THREADS="1")


@pytest.fixture
def ctx():
    with Rank(seed=1) as rank:
        yield rank


@pytest.fixture
def gen():
    with Rank() as rank:
        yield rank
