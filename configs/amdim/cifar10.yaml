# AMDIM on CIFAR-10: ResNet-18, 300 epochs on one GPU.
# For the paper's own encoder, add --model.backbone amdim --model.dim null.
model:
  class_path: ssl_framework.AMDIM
  init_args:
    backbone: resnet18_cifar
    image_size: 32
    dim: 512
    views: {crop_scale: [0.3, 1.0], shift: 0.0}  # a ResNet sees the whole image, so a shift is too easy
    optimizer: adam
    lr: 2.0e-4
    weight_decay: 1.0e-5
data:
  source: cifar10
  batch_size: 200
trainer:
  max_epochs: 300
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
