# Rotation prediction on CIFAR-10: small_cnn, 2 epochs, minutes on two cores.
model:
  class_path: ssl_framework.RotNet
  init_args:
    backbone: small_cnn
    image_size: 32
    head_widths: [128]
    milestones: []
    optimizer: adamw
    lr: 0.016
    weight_decay: 0.05
    warmup_epochs: 0.2
data:
  source: cifar10
  batch_size: 32
trainer:
  max_epochs: 2
  accelerator: cpu
  callbacks: [OnlineProbe, KNNMonitor, HealthMonitor]
