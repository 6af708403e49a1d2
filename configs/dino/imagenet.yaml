# DINO: ViT-S/16, 300 epochs, the paper's settings.
model:
  class_path: ssl_framework.DINO
  init_args:
    backbone: timm/vit_small_patch16_224
    image_size: 224
    backbone_args: {drop_path_rate: 0.1, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
    teacher_temperature: [0.04, 0.07]
    learn_gains: true
data:
  source: imagenet
  batch_size: 64  # on each device; 16 devices make the paper's 1024
trainer:
  max_epochs: 300
  devices: auto
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
