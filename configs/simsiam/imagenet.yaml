# SimSiam: ResNet-50, 100 epochs, the paper's settings.
model:
  class_path: ssl_framework.SimSiam
  init_args:
    backbone: resnet50
    image_size: 224
    backbone_args: {zero_init_residual: true}
    optimizer: sgd
    lr: 0.05
    weight_decay: 1.0e-4
data:
  source: imagenet
  batch_size: 64  # on each device; 8 devices make the paper's 512
trainer:
  max_epochs: 100
  devices: auto
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
