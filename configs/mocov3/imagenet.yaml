# MoCo v3: ViT-S/16, 300 epochs, the paper's settings.
model:
  class_path: ssl_framework.MoCoV3
  init_args:
    backbone: timm/vit_small_patch16_224
    backbone_args: {num_heads: 12, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
    image_size: 224
    temperature: 0.2
    optimizer: adamw
    lr: 1.5e-4
    weight_decay: 0.1
    warmup_epochs: 40
data:
  source: imagenet
  batch_size: 128  # on each device; 32 devices make the paper's 4096
trainer:
  max_epochs: 300
  devices: auto
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
