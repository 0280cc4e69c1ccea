# Baselines and ablations for `sb3-dueling study --file`, beside the four variants that it has built in.

zoo_dqn:
  algo: dqn

# The zoo's Atari recipe with dueling_ddqn's warm-up, and its 50,000 steps of epsilon decay, out of its 10 million.
zoo_dqn_early:
  algo: dqn
  learning_starts: 3000
  exploration_fraction: 0.005

# Only a centered image can have its scoreboard hidden.
no_centring:
  policy_kwargs: {centre_images: false, blank_rows: 0}

one_step:
  n_steps: 1

no_repeat:
  exploration_repeat: 1
