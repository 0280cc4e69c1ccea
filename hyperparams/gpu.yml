# For `-conf gpu`. UNMEASURED: it has never run on a GPU, and has no scores.
# The network's width, the envs and the batches are those of Schmidt and Schmied (2021). One run is 10 million frames.
atari:
  env_wrapper:
    - sb3_dueling.AtariPreprocessing
  frame_stack: 4
  batched: true
  policy: ImpalaPolicy
  policy_kwargs: "dict(features_extractor_kwargs=dict(width=2), layer_norm=True, optimizer_kwargs=dict(eps=2e-5))"
  n_envs: 64
  n_timesteps: !!float 2.5e6
  buffer_size: 1000000
  learning_starts: 20000
  learning_rate: !!float 2.5e-4
  # Two batches for each step of the 64 envs: 8 samples a step.
  batch_size: 256
  train_freq: [32, transition]
  target_update_interval: 8000
  n_steps: 3
  prioritized_replay: true
  exploration_steps: 250000
  exploration_repeat: 100
  exploration_final_eps: 0.01
  evaluation_eps: 0.001
