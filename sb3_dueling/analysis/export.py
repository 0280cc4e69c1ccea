"""Exports an agent: to ONNX, with the processing between the env and the network included, or as a small zip."""

import importlib.util
import json
import logging
import warnings
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_dueling.action_selection import select_greedy_actions
from sb3_dueling.dueling_ddqn import DuelingDoubleDQN
from sb3_dueling.envs.action_masks import MASK_KEY
from sb3_dueling.files import atomic_write
from sb3_dueling.trees import get_leaves
from sb3_dueling.zoo.runs import open_run

# Torch specializes a dimension of size 1, so the example batch has 2 rows.
_EXAMPLE_BATCH_SIZE = 2


class _EnvWrappers(nn.Module):
    """What ``VecNormalize`` and ``VecTransposeImage`` did to one leaf of an observation."""

    def __init__(self, model: DuelingDoubleDQN, key: str | None, space: spaces.Space) -> None:
        super().__init__()
        self.transposes = model.transposes_images and is_image_space(space)
        self.statistics = None
        dtype = space.dtype
        normalization = model.normalization
        if normalization is not None and normalization.options["norm_obs"]:
            statistics = normalization.statistics["obs_rms"]
            statistics = statistics if key is None else statistics.get(key)
            if statistics is not None:
                deviation = np.sqrt(statistics.var + normalization.options["epsilon"])
                self.statistics = [th.tensor(array, dtype=th.float32) for array in (statistics.mean, deviation)]
                self.limit = normalization.options["clip_obs"]
                dtype = normalization.raw_dtypes[key]
        # A copy, since sampling would advance the model's own generator.
        example = th.from_numpy(np.stack([deepcopy(space).sample()] * _EXAMPLE_BATCH_SIZE).astype(dtype))
        self.example = example.permute(0, 2, 3, 1).contiguous() if self.transposes else example

    def forward(self, observations: th.Tensor) -> th.Tensor:
        if self.statistics is not None:
            mean, deviation = self.statistics
            observations = ((observations.float() - mean) / deviation).clamp(-self.limit, self.limit)
        return observations.permute(0, 3, 1, 2) if self.transposes else observations


class _Agent(nn.Module):
    """From the env's observations to Q-values and greedy actions, on the CPU."""

    def __init__(self, model: DuelingDoubleDQN) -> None:
        super().__init__()
        space = model.observation_space
        keys: list[str | None] = list(space.keys()) if isinstance(space, spaces.Dict) else [None]
        wrappers = [_EnvWrappers(model, key, leaf) for key, leaf in zip(keys, get_leaves(space), strict=True)]
        self.keys, self.wrappers = keys, nn.ModuleList(wrappers)
        self.network = deepcopy(model.q_net).cpu()
        self.first_action = int(model.action_space.start)
        #: An example of each input, by name, in the order that ``forward`` takes them
        self.examples = {
            "obs" if key is None else f"obs.{key}": wrapper.example for key, wrapper in zip(keys, wrappers, strict=True)
        }
        self.mask_index = None
        if model.trained_with_masks and model.use_action_masks:
            if MASK_KEY not in keys:
                self.examples[MASK_KEY] = th.ones(_EXAMPLE_BATCH_SIZE, int(model.action_space.n), dtype=th.bool)
            self.mask_index = keys.index(MASK_KEY) if MASK_KEY in keys else len(keys)

    def forward(self, inputs: list[th.Tensor]) -> tuple[th.Tensor, th.Tensor]:
        leaves = {key: wrapper(leaf) for key, wrapper, leaf in zip(self.keys, self.wrappers, inputs, strict=False)}
        q_values = self.network(leaves.get(None, leaves))
        masks = None
        if self.mask_index is not None:
            # A frame stack ends with the current mask.
            masks = inputs[self.mask_index][:, -q_values.shape[1] :].bool()
        return q_values, select_greedy_actions(q_values, masks) + self.first_action


def export_zip(run: str | Path | DQN, output: str | Path, load_best: bool = False) -> None:
    """Write the agent as ``save_for_inference`` does. The parameters are ``export_onnx``'s."""
    trained = open_run(run, load_best=load_best)
    output = Path(output) if Path(output).suffix else Path(f"{output}.zip")
    if trained.model_path is not None and trained.model_path.resolve() == output.resolve():
        raise ValueError(f"{output} is the model to export, and would lose its optimizer state: choose another file.")
    trained.complete_env_description()
    trained.model.save_for_inference(output)


def export_onnx(run: str | Path | DQN, output: str | Path, load_best: bool = False) -> dict[str, str]:
    """
    Write a model with the input ``obs`` (``obs.KEY`` for Dict observations) and the outputs ``q`` and ``action``.

    A model trained with action masks that are not in its observations also gets the input ``action_mask``.
    The metadata entry ``env_description`` holds the model's attribute of that name, as JSON.

    :param run: A zoo run directory, a model file, or a model on any device; of ``DuelingDoubleDQN`` or SB3's ``DQN``
    :param output: The file to write
    :param load_best: Whether to export a run directory's ``best_model.zip``
    :return: Each input's type and shape
    """
    if importlib.util.find_spec("onnxscript") is None:
        raise ModuleNotFoundError('Export needs the onnx extra: run pip install ".[onnx]" in the sb3-dueling checkout.')
    trained = open_run(run, load_best=load_best)
    trained.complete_env_description()
    agent = _Agent(trained.model).eval()
    batch_dimension = th.export.Dim("batch")
    # The exporter reports on its own internals and on torchvision, none of which concerns the user.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = th.onnx.export(
                agent,
                (list(agent.examples.values()),),
                input_names=list(agent.examples),
                output_names=["q", "action"],
                dynamic_shapes=([{0: batch_dimension}] * len(agent.examples),),
                verbose=False,
            )
        except th.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise ValueError(f"This model's network cannot be exported to ONNX: {cause}") from error
    assert program is not None
    program.model.metadata_props["env_description"] = json.dumps(trained.model.env_description)
    with atomic_write(output, ".onnx") as stream:
        stream.write(program.model_proto.SerializeToString())
    return {
        name: f"{example.numpy().dtype}[{', '.join(['batch', *map(str, example.shape[1:])])}]"
        for name, example in agent.examples.items()
    }
