# A small R2D2 with a ReLIC encoder on a pixel game that needs memory: from chance (0.25) to about 1 on a CPU.
model:
  class_path: ssl_framework.R2D2
  init_args:
    game: recall
    objective: relic
    feed_action: false  # or repeating an action would do for a memory
    image_size: 36
    backbone_args: {widths: [16, 32, 64], dim: 64}
    lstm_width: 64
    actors: 32
    actor_steps: 2
    burn_in: 2
    sequence_length: 16
    n_step: 2
    discount: 0.9
    batch_size: 16
    encoder_batch_size: 64
    replay_size: 2000
    min_replay_size: 64
    replay_budget_gb: 0.1
    lr: 0.002
    adam_epsilon: 1.0e-6
    target_period: 50
    updates_per_epoch: 250
    eval_episodes: 200
trainer:
  max_epochs: 4
  accelerator: cpu
