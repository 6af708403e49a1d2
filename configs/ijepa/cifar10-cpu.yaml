# I-JEPA on CIFAR-10: a small ViT, 4 epochs, minutes on two cores.
model:
  class_path: ssl_framework.IJEPA
  init_args:
    backbone: timm/vit_tiny_patch16_224
    image_size: 32
    backbone_args: {patch_size: 8, embed_dim: 128, depth: 4, num_heads: 4, mlp_ratio: 2, class_token: false, global_pool: avg, fc_norm: false}
    views: {crop_scale: [0.6, 1.0]}
    predictor_dim: 64
    predictor_depth: 1
    predictor_heads: 2
    ema_decay: [0.99, 1.0]
    optimizer: adamw
    lr: 0.001
    weight_decay: 0.05
    warmup_epochs: 0.2
data:
  source: cifar10
  batch_size: 128
trainer:
  max_epochs: 4
  accelerator: cpu
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
