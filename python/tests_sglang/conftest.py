import pytest

import rig  # noqa: F401

pytest.register_assert_rewrite("rig.pairs", "rig.servers", "services")


@pytest.fixture
def fleet(tmp_path):
    from services import Fleet

    with Fleet(tmp_path) as fleet:
        yield fleet
