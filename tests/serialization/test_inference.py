from pathlib import Path

import numpy as np
import pytest
import torch as th
from helpers import OBSERVATION_KINDS, make_model

from sb3_dueling import DuelingDoubleDQN


@pytest.mark.parametrize("kind", OBSERVATION_KINDS)
def test_inference_file_predicts_alike_and_can_train_again(kind):
    model = make_model(kind).learn(44)
    model.save_for_inference("agent")
    loaded = DuelingDoubleDQN.load("agent", OBSERVATION_KINDS[kind][1](), device="cpu")
    np.testing.assert_array_equal(loaded.predict_values(model._last_obs).q, model.predict_values(model._last_obs).q)
    th.testing.assert_close(loaded.q_net_target.state_dict(), model.q_net.state_dict(), atol=0, rtol=0)
    assert not loaded.policy.optimizer.state
    assert loaded.learn(16)._n_updates > model._n_updates


def test_inference_file_is_a_quarter_of_the_size_and_later_saves_are_complete():
    model = make_model("image").learn(28)
    model.save_for_inference("agent")
    model.save("model")
    assert Path("agent.zip").stat().st_size / Path("model.zip").stat().st_size == pytest.approx(0.28, abs=0.04)
    assert DuelingDoubleDQN.load("model").policy.optimizer.state
