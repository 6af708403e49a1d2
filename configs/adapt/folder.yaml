# Adapt a pretrained encoder to your own images, and keep the best. Add --data.source FOLDER --minutes N.
# --model.init_from names another encoder than DINOv2-small, and --model.views a preset for your kind of images.
# The run chooses the size and the batch.
name: adapt
plan: true
cpu_bfloat16: true
model:
  class_path: ssl_framework.SimCLR
  init_args:
    backbone: hf/facebook/dinov2-small
    whole_image: true
    adaptation: {train_blocks: 2}
    views: {preset: photo}
    temperature: 0.2
    hidden_dim: 512
    optimizer: adamw
    lr: 0.0003
    lr_scaling: none
    weight_decay: 0.0
    warmup_steps: 20
trainer:
  max_epochs: 10
  check_val_every_n_epoch: null
  limit_val_batches: 8
  callbacks: [HealthMonitor]
