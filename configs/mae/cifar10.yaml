# MAE on CIFAR-10: ViT-Tiny, 800 epochs on one GPU. Untuned.
model:
  class_path: ssl_framework.MAE
  init_args:
    backbone: timm/vit_tiny_patch16_224
    image_size: 32
    backbone_args: {patch_size: 4, global_pool: avg, fc_norm: false}
    decoder_dim: 192
    decoder_depth: 4
    decoder_heads: 3
    lr: 5.0e-4
data:
  source: cifar10
  batch_size: 512
trainer:
  max_epochs: 800
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
