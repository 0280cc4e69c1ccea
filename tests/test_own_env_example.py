import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "own_env.md"


def test_example_learns_profitable_policy():
    example, variables = re.search(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1], {}
    # The example's env asserts that each action is legal.
    exec(example, variables)
    assert variables["model"].trained_with_masks
    # Random legal orders earn about 35,000.
    assert variables["mean_profit"] > 50_000
