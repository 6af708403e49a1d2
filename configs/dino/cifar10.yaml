# DINO on CIFAR-10: ResNet-18, 200 epochs on one GPU. Untuned.
model:
  class_path: ssl_framework.DINO
  init_args:
    backbone: resnet18_cifar
    image_size: 32
    views: {blur: 0.0, local: {size: 16, crop_scale: [0.1, 0.4]}}
    local_crops: 4
    prototypes: 4096
    ema_decay: [0.99, 1.0]
    optimizer: adamw
    lr: 0.001
    weight_decay: 0.05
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
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
