# A small R2D2 with a ReLIC encoder on Pong, for a CPU: it shows the parts working, and is far too short to win.
model:
  class_path: ssl_framework.R2D2
  init_args:
    game: pong
    objective: relic
    # With the paper's shift, temperature and epsilon, the representation loss stays at chance in a run this short.
    views: {shift_pixels: 1}
    objective_args: {temperature: 0.1}
    encoder_epsilon: 1.0e-8
    full_action_space: false
    backbone_args: {widths: [16, 32, 32], dim: 128, mean: [0.34], std: [0.1]}  # the mean is the grey of the field
    lstm_width: 128
    actors: 16
    actor_steps: 4
    burn_in: 4
    sequence_length: 16
    batch_size: 8
    encoder_batch_size: 32
    replay_size: 5000
    min_replay_size: 128
    replay_budget_gb: 1
    lr: 5.0e-4
    target_period: 100
    updates_per_epoch: 250
    eval_episodes: 2
    max_episode_frames: 20000
trainer:
  max_epochs: 2
  accelerator: cpu
