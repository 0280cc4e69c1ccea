"""Lists the settings of a study's variants, for its page."""

import ast
from collections.abc import Mapping

from sb3_dueling.analysis.study.plan import Job

#: Each value as text, by name
type Settings = dict[str, str]


def _parse_mapping(node: ast.expr) -> Settings:
    """Reads ``dict(a=1) | {"b": 2}`` without evaluating it, or raises ``ValueError``."""
    match node:
        case ast.BinOp(left, ast.BitOr(), right):
            return _parse_mapping(left) | _parse_mapping(right)
        case ast.Call(ast.Name("dict"), [], keywords) if all(keyword.arg for keyword in keywords):
            return {str(keyword.arg): ast.unparse(keyword.value) for keyword in keywords}
        case ast.Dict(keys, values) if None not in keys:
            return {ast.literal_eval(key): ast.unparse(value) for key, value in zip(keys, values, strict=True) if key}
    raise ValueError(f"{ast.unparse(node)} is not a mapping literal.")


def flatten_settings(job: Job) -> Settings:
    """The recipe of ``job``, with each entry of ``policy_kwargs`` and ``env_kwargs`` as a setting of its own."""
    config = {"algo": job.algo} | job.config | {"env_kwargs": job.get_env_kwargs(), "minutes": job.minutes}
    settings = {}
    for name, value in config.items():
        text = str(job.n_timesteps if name == "n_timesteps" else value)
        if name in ("policy_kwargs", "env_kwargs") and value is not None:
            try:
                entries = _parse_mapping(ast.parse(text.strip(), mode="eval").body)
            except SyntaxError, ValueError:
                settings[name] = text
            else:
                settings |= {f"{name}.{key}": entry for key, entry in entries.items()}
        elif value is not None:
            settings[name] = text
    return dict(sorted(settings.items()))


def split_shared_settings(settings: Mapping[str, Settings]) -> tuple[Settings, dict[str, Settings]]:
    """The settings that all variants have, and the remaining ones of each variant."""
    first, *others = settings.values()
    shared = {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}
    return shared, {
        variant: {name: value for name, value in entries.items() if name not in shared}
        for variant, entries in settings.items()
    }
