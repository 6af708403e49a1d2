# DINOv2 on CIFAR-10: ViT-Tiny, 200 epochs on one GPU. Untuned.
model:
  class_path: ssl_framework.DINOv2
  init_args:
    backbone: timm/vit_tiny_patch16_224
    image_size: 32
    backbone_args: {patch_size: 4, reg_tokens: 4, no_embed_class: true}
    views: {blur: 0.0, local: {size: 16, crop_scale: [0.1, 0.4]}}
    local_crops: 4
    prototypes: 4096
    lr: 5.0e-5
data:
  source: cifar10
  batch_size: 256
trainer:
  max_epochs: 200
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
