# iBOT on CIFAR-10: a small ViT, 5 epochs, minutes on two cores.
model:
  class_path: ssl_framework.IBOT
  init_args:
    backbone: timm/vit_tiny_patch16_224
    image_size: 32
    backbone_args: {patch_size: 8, embed_dim: 96, depth: 3, num_heads: 3, mlp_ratio: 2, global_pool: avg, fc_norm: false}
    views: {crop_scale: [0.5, 1.0], jitter_strength: [0.4, 0.4, 0.4, 0.1], grayscale: 0.1, blur: 0.0, solarize: 0.0}
    local_crops: 0
    prototypes: 256
    hidden_dim: 128
    dim: 64
    learn_gains: false
    freeze_epochs: 0
    ema_decay: 0.98
    teacher_temperature: 0.04
    optimizer: muon
    lr: 0.01
    weight_decay: 0.05
    warmup_epochs: 0.2
data:
  source: cifar10
  batch_size: 128
trainer:
  max_epochs: 5
  accelerator: cpu
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
