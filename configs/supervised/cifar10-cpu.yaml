# Supervised training on CIFAR-10: small_cnn, 3 epochs, minutes on two cores.
model:
  class_path: ssl_framework.Supervised
  init_args:
    backbone: small_cnn
    image_size: 32
    optimizer: adamw
    lr: 0.006
    weight_decay: 0.05
    warmup_epochs: 0.2
data:
  source: cifar10
  batch_size: 128
trainer:
  max_epochs: 3
  accelerator: cpu
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
