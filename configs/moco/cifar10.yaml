# MoCo on CIFAR-10: ResNet-18, 200 epochs on one GPU, as in the authors' demo with the symmetric loss.
model:
  class_path: ssl_framework.MoCo
  init_args:
    backbone: resnet18_cifar
    image_size: 32
    version: 1  # a linear head
    views: {crop_scale: [0.08, 1.0], jitter: 0.8, jitter_strength: [0.4, 0.4, 0.4, 0.1]}
    temperature: 0.1
    queue_size: 4096
    ema_decay: 0.99
    symmetric: true
    optimizer: sgd
    lr: 0.03
    weight_decay: 5.0e-4
    milestones: []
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
