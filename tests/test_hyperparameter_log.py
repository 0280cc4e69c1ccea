from pathlib import Path

from helpers import make_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata


def test_settings_reach_tensorboard():
    settings = {"gamma": 0.5, "train_freq": (8, "transition"), "policy_kwargs": {"net_arch": [8]}}
    make_model(tensorboard_log="board", **settings).learn(8)
    events = EventAccumulator(str(next(Path("board").iterdir()))).Reload()
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    assert values["gamma"].number_value == 0.5
    assert [values[name].string_value for name in ("train_freq", "policy_kwargs/net_arch")] == ["8 transition", "[8]"]
