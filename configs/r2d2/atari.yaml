# R2D2 with a ReLIC encoder, 15 billion frames, the papers' settings. Choose --model.game and --model.objective.
model:
  class_path: ssl_framework.R2D2
  init_args:
    game: pong
    objective: relic  # or simclr, curl, byol, augmentation, none
    # These five are for each process: with N of them, divide by N. docs/reference/agent.md says which values are our own.
    actors: 256
    batch_size: 64
    encoder_batch_size: 512
    replay_size: 100000  # 57.4 GB
    min_replay_size: 5000
    replay_budget_gb: 64
    actor_steps: 25
    updates_per_epoch: 2500
trainer:
  max_epochs: 235
  precision: 32-true
