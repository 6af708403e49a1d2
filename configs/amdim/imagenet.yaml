# AMDIM: the paper's smaller encoder at 128 px, 50 epochs.
# Its large one is {width: 320, dim: 2560, depth: 10}.
model:
  class_path: ssl_framework.AMDIM
  init_args:
    backbone: amdim
    image_size: 128
    backbone_args: {width: 192, dim: 1536, depth: 8}
    optimizer: adam
    lr: 2.0e-4
    weight_decay: 1.0e-5
    warmup_steps: 500
    milestones: [0.6, 0.9]
    milestone_decay: 0.2
data:
  source: imagenet
  batch_size: 120  # on each device; 4 devices make the 480 of the authors' command
trainer:
  max_epochs: 50
  devices: auto
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 5}
    - HealthMonitor
