# iBOT on CIFAR-10: a small ViT, 2 epochs, minutes on two cores.
model:
  class_path: ssl_framework.IBOT
  init_args:
    backbone: timm/vit_tiny_patch16_224
    image_size: 32
    backbone_args: {patch_size: 8, embed_dim: 128, depth: 4, num_heads: 4, mlp_ratio: 2, global_pool: avg, fc_norm: false}
    views: {crop_scale: [0.35, 1.0], jitter_strength: [0.4, 0.4, 0.4, 0.1], grayscale: 0.1, blur: 0.0, solarize: 0.0, local: {size: 16, crop_scale: [0.15, 0.4]}}
    local_crops: 2
    prototypes: 512
    hidden_dim: 256
    dim: 64
    ema_decay: 0.95
    teacher_temperature: 0.04
    optimizer: adamw
    lr: 0.003
    weight_decay: 0.05
    warmup_epochs: 0.2
data:
  source: cifar10
  batch_size: 128
trainer:
  max_epochs: 2
  accelerator: cpu
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
