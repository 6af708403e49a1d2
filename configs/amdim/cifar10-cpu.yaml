# AMDIM on CIFAR-10: small_cnn, 3 epochs, minutes on two cores.
model:
  class_path: ssl_framework.AMDIM
  init_args:
    backbone: small_cnn
    image_size: 32
    views: {crop_scale: [0.35, 1.0], jitter_strength: [0.4, 0.4, 0.4, 0.1], grayscale: 0.1, blur: 0.0, solarize: 0.0}
    dim: 64
    optimizer: adamw
    lr: 0.012
    weight_decay: 0.05
    warmup_epochs: 0.2
    lr_scaling: linear
    milestones: []
data:
  source: cifar10
  batch_size: 64
trainer:
  max_epochs: 3
  accelerator: cpu
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 3}
    - HealthMonitor
