import pytest

import rig  # noqa: F401

pytest.register_assert_rewrite("rig.pairs", "rig.servers")


@pytest.fixture
def fleet(tmp_path):
    from rig.servers import Fleet

    with Fleet(tmp_path) as fleet:
        yield fleet
