# NNCLR on CIFAR-10: ResNet-18, 200 epochs on one GPU. Untuned.
model:
  class_path: ssl_framework.NNCLR
  init_args:
    backbone: resnet18_cifar
    image_size: 32
    views: {blur: 0.0}
    temperature: 0.2
    queue_size: 8192
    optimizer: sgd
    lr: 0.12
    weight_decay: 5.0e-4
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
