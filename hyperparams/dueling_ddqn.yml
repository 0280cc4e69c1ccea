# `train_freq` is in transitions, so each recipe keeps its updates per transition at any `n_envs`.

# The learning rate and epsilon decay over fractions of the run, so it suits any `-n`.
atari:
  env_wrapper:
    # While the values are near 0, the end of a return alone hardly marks the action that lost a life. The game may
    # report the loss 30 steps after that action, so the discount leaves less than half of the penalty.
    - sb3_dueling.AtariPreprocessing: {life_loss_penalty: 4}
  frame_stack: 4
  batched: true
  policy: CnnPolicy
  # Pooling carries what is learned at one position to the others. Narrow bins resolve the values of sparse rewards.
  policy_kwargs: >-
    dict(features_extractor_kwargs=dict(pooled_channels=128, features_dim=256), histogram_bins=151,
    optimizer_class="muon", optimizer_kwargs=dict(hidden_gain=0.5))
  n_envs: 16
  n_timesteps: !!float 1e7
  eval_freq: 50000
  buffer_size: 1000000
  learning_starts: 3000
  learning_rate: lin_1e-3
  batch_size: 128
  train_freq: [32, transition]
  target_update_interval: 640
  # The horizon grows with the data, whatever the run's length: with little data, a long one mostly adds noise.
  horizon_steps: 2000000
  initial_gamma: 0.97
  gamma: 0.99
  initial_n_steps: 9
  n_steps: 3
  max_image_shift: 3
  prioritized_replay: true
  priority_exponent: 0.7
  exploration_fraction: 0.1
  # Some games, such as Freeway, give a reward only after dozens of steps in one direction.
  exploration_repeat: 100
  exploration_final_eps: 0.01
  evaluation_eps: 0.001

PongNoFrameskip-v4:
  <<: &pong
    env_wrapper:
      - sb3_dueling.AtariPreprocessing
    frame_stack: 4
    policy: CnnPolicy
    n_envs: 16
    learning_starts: 3000
    train_freq: [16, transition]
    prioritized_replay: true
    evaluation_eps: 0.001
  batched: true
  # The top 12 rows are the scoreboard, which makes every rally look new. Three sprites need few channels.
  policy_kwargs: >-
    dict(blank_rows=12, features_extractor_kwargs=dict(width=0.5, features_dim=256),
    histogram_bins=21, histogram_limit=1.2,
    optimizer_kwargs=dict(eps=2e-5, weight_decay=0.1, decoupled_weight_decay=True))
  n_timesteps: !!float 2.4e5
  eval_freq: 80000
  # The whole run: a winning agent rarely sees the serve that follows a lost point, and would forget how to return it.
  buffer_size: 240000
  # Each rally is its own return, so every value lies between -1 and 1, within the histogram.
  terminal_on_reward: true
  learning_rate: lin_1.5e-3
  batch_size: 128
  target_update_interval: 500
  # Early on, the discount rewards a returned ball. Later it would make a fast, risky shot worth more than a safe one.
  initial_gamma: 0.985
  gamma: 0.998
  initial_n_steps: 10
  n_steps: 4
  priority_exponent: 0.7
  exploration_steps: 20000
  # Moves a winning agent off its usual trajectory often enough to learn the others.
  exploration_final_eps: 0.04
  # A greedy agent repeats a few rallies. If one of them loses, only training without random actions repeats it too.
  greedy_fraction: 0.25

# Sticky actions leave no rally to repeat, so the agent needs more episodes, each replayed less often.
ALE/Pong-v5:
  <<: *pong
  policy_kwargs: "dict(blank_rows=12, optimizer_kwargs=dict(eps=1.5e-4))"
  n_timesteps: !!float 1e6
  buffer_size: 300000
  learning_rate: lin_1e-3
  batch_size: 64
  target_update_interval: 1000
  advantage_penalty: 1.0
  final_advantage_penalty: 0.0
  n_steps: 5
  exploration_steps: 30000
  exploration_final_eps: 0.01

# For any other env. Its schedules are fractions of the run, so it suits any `-n`.
default: &default
  policy: MlpPolicy
  policy_kwargs: "dict(net_arch=[128, 128])"
  n_timesteps: !!float 1e6
  buffer_size: 100000
  learning_starts: 1000
  learning_rate: lin_2e-3
  batch_size: 128
  train_freq: [4, transition]
  target_update_interval: 250
  n_steps: 3
  # Huber's loss underweights rare, large costs. Value scaling keeps squared errors independent of the units.
  loss: mse
  exploration_fraction: 0.4
  exploration_repeat: 20
  exploration_final_eps: 0.02
  evaluation_eps: 0.0

CartPole-v1: &classic
  <<: *default
  n_envs: 4
  n_timesteps: !!float 5e4
  n_steps: 5
  loss: huber
  exploration_fraction: null
  exploration_steps: 10000
  exploration_repeat: 1

Acrobot-v1: &sparse_reward
  <<: *classic
  n_timesteps: !!float 1e5
  buffer_size: 50000
  train_freq: [2, transition]
  n_steps: 3
  # The goal takes long pushes one way to find, and its few transitions must then be replayed often.
  exploration_repeat: 100
  exploration_steps: 25000
  prioritized_replay: true

MountainCar-v0:
  <<: *sparse_reward
  n_timesteps: !!float 1.2e5
  buffer_size: 100000
  train_freq: [4, transition]
  # Only one random episode in fifty reaches the flag, and until one has there is nothing to learn.
  learning_starts: 40000
  exploration_steps: 80000

LunarLander-v3:
  <<: *default
  n_envs: 8
  n_timesteps: !!float 2e5
  learning_rate: lin_1.5e-3
  # The reward for landing comes hundreds of steps after the start.
  gamma: 0.995
  target_update_interval: 500
  n_steps: 5
  exploration_fraction: 0.1
  exploration_repeat: 1
  exploration_final_eps: 0.05

# Deterministic and tabular: one-step targets are exact, and exploration must cover every start state.
Taxi-v4:
  <<: *default
  policy_kwargs: "dict(net_arch=[64])"
  n_envs: 8
  n_timesteps: !!float 8e4
  learning_starts: 10000
  learning_rate: lin_5e-3
  batch_size: 256
  gamma: 0.95
  train_freq: [8, transition]
  target_update_interval: 400
  n_steps: 1
  exploration_fraction: 0.8
  exploration_repeat: 1
  exploration_final_eps: 0.2

# Slippery and tabular: large batches average the noise, and one-step targets are unbiased by the exploration.
FrozenLake-v1:
  <<: *default
  policy_kwargs: "dict(net_arch=[64])"
  n_envs: 8
  n_timesteps: !!float 2e4
  learning_rate: lin_3e-3
  batch_size: 256
  target_update_interval: 100
  n_steps: 1
  exploration_repeat: 1
  exploration_final_eps: 0.2

MiniGrid-DoorKey-5x5-v0: &minigrid
  <<: *default
  # No policy takes the mission's text. The image is flattened for an MLP, which is several times faster than a CNN.
  env_wrapper:
    - minigrid.wrappers.ImgObsWrapper
    - gymnasium.wrappers.FlattenObservation
  n_envs: 8
  n_timesteps: !!float 1.5e4
  learning_starts: 3000
  learning_rate: lin_1e-3
  batch_size: 64
  # Most actions leave the state unchanged, and only the discount makes them worse than the best one.
  gamma: 0.9
  prioritized_replay: true
  exploration_fraction: 0.6
  exploration_repeat: 1
  exploration_final_eps: 0.1

MiniGrid-Empty-Random-6x6-v0:
  <<: *minigrid
  n_timesteps: !!float 6e3
