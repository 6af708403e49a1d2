# A small Myrtle-5 at 16 px with no augmentation or decay, which learns 4,000 images by heart: for `rrm --recipe`.
model:
  class_path: ssl_framework.Supervised
  init_args:
    backbone: myrtle5
    image_size: 16
    backbone_args: {width: 32}
    views: {shift: 0.0, flip: 0.0}
    optimizer: adamw
    lr: 0.004
    weight_decay: 0.0
    warmup_epochs: 1
data:
  source: cifar10
  batch_size: 64
trainer:
  max_epochs: 16
  accelerator: cpu
