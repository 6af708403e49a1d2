# I-JEPA on CIFAR-10: ViT-Tiny, 300 epochs on one GPU. Untuned.
model:
  class_path: ssl_framework.IJEPA
  init_args:
    backbone: timm/vit_tiny_patch16_224
    image_size: 32
    backbone_args: {patch_size: 4, class_token: false, global_pool: avg, fc_norm: false}
    predictor_dim: 96
    predictor_depth: 4
    predictor_heads: 3
data:
  source: cifar10
  batch_size: 512
trainer:
  max_epochs: 300
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
