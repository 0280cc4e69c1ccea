"""A ``VecNormalize``'s state, kept inside the model so that the two cannot be separated."""

from copy import deepcopy
from typing import Any, NamedTuple

from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

_OPTIONS = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")


class Normalization(NamedTuple):
    """Saved models pickle this class by name, and its fields by position."""

    options: dict[str, Any]
    statistics: dict[str, Any]
    #: The dtypes that the env itself returns, by key; None is the key of a plain observation
    raw_dtypes: dict[str | None, Any]

    @classmethod
    def from_normalizer(cls, normalizer: VecNormalize) -> Normalization:
        state = vars(normalizer)
        statistics: dict[str, Any] = {name: deepcopy(state[name]) for name in ("obs_rms", "ret_rms") if name in state}
        raw_space = normalizer.venv.observation_space
        dtypes = {key: space.dtype for key, space in getattr(raw_space, "spaces", {None: raw_space}).items()}
        return cls({name: getattr(normalizer, name) for name in _OPTIONS}, statistics, dtypes)

    def apply(self, env: VecEnv, training: bool) -> VecEnv:
        """Restore the statistics into the ``VecNormalize`` of ``env``, or into a new one around it."""
        normalizer = unwrap_vec_normalize(env)
        if normalizer is None:
            env = normalizer = VecNormalize(env, **self.options)
        elif normalizer.norm_obs != self.options["norm_obs"]:
            raise ValueError(
                f"The model was trained under VecNormalize with norm_obs={self.options['norm_obs']}, "
                f"but the env has norm_obs={normalizer.norm_obs}."
            )
        vars(normalizer).update(deepcopy(self.statistics), training=training)
        return env

    def apply_if_unfitted(self, env: VecEnv) -> VecEnv:
        """A ``VecNormalize`` that has seen a step was loaded or trained by the user, and keeps its statistics."""
        normalizer = unwrap_vec_normalize(env)
        if normalizer is None:
            return self.apply(env, training=True)
        return env if normalizer.ret_rms.count >= 1 else self.apply(env, normalizer.training)
