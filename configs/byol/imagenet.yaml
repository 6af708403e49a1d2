# BYOL: ResNet-50, 1,000 epochs, the paper's settings.
model:
  class_path: ssl_framework.BYOL
  init_args:
    backbone: resnet50
    image_size: 224
    backbone_args: {zero_init_residual: true}
    ema_decay: [0.996, 1.0]
    optimizer: lars
    lr: 0.2
    weight_decay: 1.5e-6
    warmup_epochs: 10
data:
  source: imagenet
  batch_size: 128  # on each device; 32 devices make the paper's 4096, and the rate follows the total
trainer:
  max_epochs: 1000
  devices: auto
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
