# VICReg: ResNet-50, 1,000 epochs, the paper's settings.
model:
  class_path: ssl_framework.VICReg
  init_args:
    backbone: resnet50
    image_size: 224
    backbone_args: {zero_init_residual: true}
    optimizer: lars
    lr: 0.2
    weight_decay: 1.0e-6
    warmup_epochs: 10
data:
  source: imagenet
  batch_size: 64  # on each device; 32 devices make the paper's 2048
trainer:
  max_epochs: 1000
  devices: auto
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
