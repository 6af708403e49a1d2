# BigBiGAN on CIFAR-10: small_cnn, 1 epoch. It runs, but is far too short to beat the untrained encoder.
model:
  class_path: ssl_framework.BigBiGAN
  init_args:
    backbone: small_cnn
    image_size: 32
    dim: 32
    generated_size: 16
    width: 16
    hidden_dim: 128
    blocks: 1
    lr: 4.0e-4
    encoder_lr_factor: 1
    discriminator_lr_factor: 6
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
