import re
from pathlib import Path


def test_the_manuals_first_example_moves_its_blocks():
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    assert names["target"].sum(dtype=int) == 2 * 2 * 20 * 4 * 128
