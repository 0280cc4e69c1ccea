"""Registers sb3-dueling with the RL Zoo, which has no plugin entry point, as the zoo's modules are imported.

Every Python process in the environment imports this file, so it imports only ``sys`` until the zoo is used.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

ZOO_MODULES = ("rl_zoo3.utils", "rl_zoo3.hyperparams_opt", "rl_zoo3.exp_manager")


class ZooFinder:
    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in ZOO_MODULES:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path, target)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            try:
                from sb3_dueling.zoo.registration import register_with

                register_with(module)
            except Exception as error:  # The zoo's own algorithms must still run.
                print(f"sb3-dueling could not register with {name}: {error!r}", file=sys.stderr)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def install() -> None:
    # A virtual environment runs its .pth files twice.
    if ZooFinder not in sys.meta_path:
        sys.meta_path.insert(0, ZooFinder)
