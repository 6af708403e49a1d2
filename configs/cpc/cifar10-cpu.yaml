# CPC v2 on CIFAR-10: small_cnn, 1 epoch, minutes on two cores.
model:
  class_path: ssl_framework.CPC
  init_args:
    backbone: small_cnn
    image_size: 32
    backbone_args: {patch_size: 8, stride: 6, widths: [32, 64, 256]}
    context_width: 32
    context_blocks: 1
    lr_scaling: linear
    optimizer: adamw
    lr: 0.012
    weight_decay: 0.05
    warmup_epochs: 0.2
data:
  source: cifar10
  batch_size: 32
trainer:
  max_epochs: 1
  accelerator: cpu
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
