# SwAV: ResNet-50, 800 epochs, the paper's settings.
model:
  class_path: ssl_framework.SwAV
  init_args:
    backbone: resnet50
    image_size: 224
    optimizer: lars
    lr: 0.3
    weight_decay: 1.0e-6
    warmup_epochs: 10
data:
  source: imagenet
  batch_size: 64  # on each device; 64 devices make the paper's 4096
trainer:
  max_epochs: 800
  devices: auto
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
