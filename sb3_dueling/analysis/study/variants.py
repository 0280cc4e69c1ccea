"""A study's variants: the built-in ones, and how overrides combine with a recipe."""

from sb3_dueling.zoo.recipes import Recipe, complete_overrides

BUILTIN_VARIANTS: dict[str, Recipe] = {
    "dqn": {"double_q": False, "policy_kwargs": {"dueling": False}},
    "ddqn": {"double_q": True, "policy_kwargs": {"dueling": False}},
    "dueling_dqn": {"double_q": False, "policy_kwargs": {"dueling": True}},
    "dueling_ddqn": {"double_q": True, "policy_kwargs": {"dueling": True}},
}


def apply_overrides(recipe: Recipe, overrides: Recipe) -> Recipe:
    """``policy_kwargs`` is merged key by key. Every other entry is replaced."""
    config = recipe | overrides
    config |= {key: value for key, value in complete_overrides(overrides).items() if key in config}
    if recipe.get("policy_kwargs") and overrides.get("policy_kwargs") is not None:
        # The zoo evaluates this entry as Python when it is a string.
        operands = (source["policy_kwargs"] for source in (recipe, overrides))
        config["policy_kwargs"] = " | ".join(f"({part if isinstance(part, str) else repr(part)})" for part in operands)
    return config
