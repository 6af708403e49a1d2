# InfoMin Aug.: ResNet-50, 200 epochs, the paper's settings.
model:
  class_path: ssl_framework.InfoMin
  init_args:
    backbone: resnet50
    image_size: 224
    temperature: 0.15
    queue_size: 65536
    ema_decay: 0.999
    optimizer: sgd
    lr: 0.03
    weight_decay: 1.0e-4
data:
  source: imagenet
  batch_size: 32  # on each device; 8 devices make the paper's 256
trainer:
  max_epochs: 200
  devices: auto
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
