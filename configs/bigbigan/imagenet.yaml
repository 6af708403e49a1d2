# BigBiGAN: a ResNet-50 encoder at 256 px and a generator at 128 px, about the paper's 500,000 steps.
model:
  class_path: ssl_framework.BigBiGAN
  init_args:
    backbone: resnet50
    image_size: 256
    dim: 120
    width: 96
    hidden_dim: 2048
data:
  source: imagenet
  batch_size: 32  # on each device; 64 devices make the paper's 2048
trainer:
  max_epochs: 800
  devices: auto
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
