# The papers' settings, for `-conf papers`: Wang et al. (2016), on the tuned Double DQN of van Hasselt et al. (2016).
# One run is 50 million steps. docs/algorithm.md lists what differs from the papers.
atari:
  env_wrapper:
    - sb3_dueling.AtariPreprocessing
  frame_stack: 4
  policy: CnnPolicy
  # RMSProp's epsilon is DQN's 0.01, scaled for a loss that is averaged over the batch rather than summed.
  policy_kwargs: >-
    dict(separate_streams=True, centre_images=False, he_init=False,
    optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(alpha=0.95, eps=0.01 / 32**2, centered=True))
  n_timesteps: !!float 5e7
  buffer_size: 1000000
  learning_starts: 50000
  learning_rate: !!float 6.25e-5
  max_grad_norm: 10
  batch_size: 32
  gamma: 0.99
  train_freq: [4, transition]
  target_update_interval: 30000
  exploration_steps: 1000000
  exploration_final_eps: 0.01
  evaluation_eps: 0.001
  overlap: false
