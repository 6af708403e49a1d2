# CPC v2: ResNet-50 on a 6 x 6 grid of 80 px patches in 260 px, 200 epochs, the paper's optimiser.
model:
  class_path: ssl_framework.CPC
  init_args:
    backbone: resnet50
    image_size: 260
    optimizer: adam
    lr: 4.0e-4
data:
  source: imagenet
  batch_size: 16  # on each device; 32 devices make the paper's 512
trainer:
  max_epochs: 200
  devices: auto
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
