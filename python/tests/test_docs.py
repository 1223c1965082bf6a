import re
from pathlib import Path

import numpy as np

import kvferry

MANUAL = (Path(__file__).parents[2] / "docs/python.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


def test_the_manuals_first_example_moves_its_blocks():
    names = {}
    exec(EXAMPLES[0], names)
    assert names["target"].sum(dtype=int) == 2 * 2 * 20 * 4 * 128


def test_the_manuals_hold_ends_in_a_prefix():
    names = {}
    exec(EXAMPLES[0], names)
    [example] = [it for it in EXAMPLES if "gen.hold(" in it]
    source, target = names["source"], np.zeros_like(names["source"])
    with names["start"](source) as ctx, names["start"](target) as gen:
        exec(example, {"kvferry": kvferry, "ctx": ctx, "gen": gen})
    assert target.sum(dtype=int) == target[:, :, 2].size
