# BigBiGAN on CIFAR-10: small_cnn, 2 epochs, minutes on two cores.
model:
  class_path: ssl_framework.BigBiGAN
  init_args:
    backbone: small_cnn
    image_size: 32
    dim: 64
    generated_size: 16
    width: 32
    hidden_dim: 256
    blocks: 1
    lr: 2.0e-4
data:
  source: cifar10
  batch_size: 64
trainer:
  max_epochs: 2
  accelerator: cpu
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
