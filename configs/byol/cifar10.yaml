# BYOL on CIFAR-10: ResNet-18, 200 epochs on one GPU.
model:
  class_path: ssl_framework.BYOL
  init_args:
    backbone: resnet18_cifar
    image_size: 32
    views: {blur: 0.0}
    hidden_dim: 1024
    dim: 256
    ema_decay: [0.99, 1.0]
    optimizer: sgd
    lr: 0.12
    weight_decay: 5.0e-4
    warmup_epochs: 10
data:
  source: cifar10
  batch_size: 512
trainer:
  max_epochs: 200
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
