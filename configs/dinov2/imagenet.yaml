# DINOv2: ViT-L/16, 100 epochs, the paper's settings.
model:
  class_path: ssl_framework.DINOv2
  init_args:
    backbone: timm/vit_large_patch16_224
    image_size: 224
    backbone_args: {init_values: 1.0e-5, drop_path_rate: 0.3}
data:
  source: imagenet
  batch_size: 64  # on each device; 32 devices make the paper's 2048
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
