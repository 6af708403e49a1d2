# A small R2D2 with a ReLIC encoder on Kung-Fu Master: far above random play within minutes on a CPU.
model:
  class_path: ssl_framework.R2D2
  init_args:
    game: kung_fu_master
    objective: relic
    # The second encoder's shift and epsilon are those of pong-cpu.
    views: {shift_pixels: 1}
    encoder_epsilon: 1.0e-8
    full_action_space: false
    image_size: 64
    backbone_args: {widths: [16, 32, 32], dim: 128, mean: [0.3], std: [0.2]}
    lstm_width: 128
    actors: 16
    actor_steps: 2
    burn_in: 2
    sequence_length: 12
    discount: 0.97
    batch_size: 8
    encoder_batch_size: 32
    replay_size: 10000
    min_replay_size: 256
    replay_budget_gb: 1
    lr: 0.001
    adam_epsilon: 1.0e-5
    target_period: 100
    updates_per_epoch: 1500
trainer:
  max_epochs: 3
  accelerator: cpu
