# A supervised Myrtle-5 on CIFAR-10, a baseline of the RRM paper: 200 epochs, the usual settings.
model:
  class_path: ssl_framework.Supervised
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
