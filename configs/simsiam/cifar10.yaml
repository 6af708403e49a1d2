# SimSiam on CIFAR-10: ResNet-18, 800 epochs on one GPU. Untuned.
model:
  class_path: ssl_framework.SimSiam
  init_args:
    backbone: resnet18_cifar
    image_size: 32
    views: {blur: 0.0}
    head_layers: 2
    optimizer: sgd
    lr: 0.03
    weight_decay: 5.0e-4
data:
  source: cifar10
  batch_size: 512
trainer:
  max_epochs: 800
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
