# I-JEPA on your own photos: ViT-Tiny at 160 px, 100 epochs. Add --data.source FOLDER.
# On a GPU it runs in mixed precision; raise --data.batch_size there.
model:
  class_path: ssl_framework.IJEPA
  init_args:
    backbone: timm/vit_tiny_patch16_224
    image_size: 160
    whole_image: true
    backbone_args: {class_token: false, global_pool: avg, fc_norm: false}
    predictor_dim: 96
    predictor_depth: 4
    predictor_heads: 3
    ema_decay: [0.99, 1.0]
    optimizer: adamw
    lr: 5.0e-4
    weight_decay: 0.05
    warmup_epochs: 5
data:
  batch_size: 64
trainer:
  max_epochs: 100
  check_val_every_n_epoch: null
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 5}
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
