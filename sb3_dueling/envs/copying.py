"""Takes a ``VecEnv``'s wrappers apart for ``deepcopy`` and ``pickle``, which fail on SB3's wrappers themselves."""

import inspect
from typing import Any, NamedTuple

from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper


class DisassembledEnv(NamedTuple):
    """
    :param wrappers: Each wrapper's class and attributes, innermost first
    """

    base_env: VecEnv
    wrappers: list[tuple[type[VecEnvWrapper], dict[str, Any]]]

    @classmethod
    def from_env(cls, env: VecEnv) -> DisassembledEnv:
        wrappers: list[tuple[type[VecEnvWrapper], dict[str, Any]]] = []
        while isinstance(env, VecEnvWrapper):
            wrappers.insert(0, (type(env), vars(env) | {"venv": None, "class_attributes": None}))
            env = env.venv
        return cls(env, wrappers)

    def assemble(self) -> VecEnv:
        env = self.base_env
        for wrapper_class, attributes in self.wrappers:
            wrapper = object.__new__(wrapper_class)
            vars(wrapper).update(attributes, venv=env, class_attributes=dict(inspect.getmembers(wrapper_class)))
            env = wrapper
        return env
