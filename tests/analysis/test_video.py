import numpy as np

from sb3_dueling.analysis.video import Trajectory, _FrameRenderer


def test_saliency_above_shared_limit_is_not_clipped():
    ramp = np.tile(np.linspace(0, 1, 16, dtype=np.float32), (16, 1))
    # The shared limit is read from every eighth map, so here from the first.
    saliency = {"Value saliency": np.stack([ramp, 64 * ramp, ramp / 2])}
    screen = np.zeros((16, 16, 3), np.uint8)
    trajectory = Trajectory(np.zeros(3), np.zeros((3, 2)), np.zeros(3, int), "ab", True, screen.shape, saliency)
    renderer = _FrameRenderer(trajectory)
    typical, strong, weak = (next(renderer._render_panels(screen, step)) for step in range(3))
    np.testing.assert_array_equal(strong, typical)
    assert 0 < weak.max() < typical.max() / 2
