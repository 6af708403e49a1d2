# MAE: ViT-B/16, 1,600 epochs, the paper's settings.
model:
  class_path: ssl_framework.MAE
  init_args:
    backbone: timm/vit_base_patch16_224
    image_size: 224
    backbone_args: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
data:
  source: imagenet
  batch_size: 64  # on each device; 64 devices make the paper's 4096
trainer:
  max_epochs: 1600
  devices: auto
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
