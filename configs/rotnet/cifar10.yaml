# Rotation prediction on CIFAR-10: the paper's 200 epochs and optimiser, with Myrtle-5 for its network in network.
model:
  class_path: ssl_framework.RotNet
  init_args:
    backbone: myrtle5
    image_size: 32
    optimizer: sgd
    lr: 0.2  # 0.1 at this batch size
    weight_decay: 5.0e-4
data:
  source: cifar10
  batch_size: 128
trainer:
  max_epochs: 200
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
