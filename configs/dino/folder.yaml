# DINO on your own photos: ViT-Tiny at 160 px, 100 epochs. Add --data.source FOLDER.
# On a GPU it runs in mixed precision; raise --data.batch_size there.
model:
  class_path: ssl_framework.DINO
  init_args:
    backbone: timm/vit_tiny_patch16_224
    image_size: 160
    whole_image: true
    prototypes: 4096
    local_crops: 4
    hidden_dim: 1024
    ema_decay: [0.99, 1.0]
    optimizer: adamw
    lr: 0.002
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
