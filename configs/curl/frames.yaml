# CURL with its Atari settings, on a folder of frames at 84 px. Add --data.source FOLDER.
model:
  class_path: ssl_framework.CURL
  init_args:
    backbone: small_cnn
    image_size: 84
    dim: 128
    scale: 0.1
    ema_decay: 0.999
    optimizer: adam
    lr: 1.0e-4
data:
  batch_size: 32
trainer:
  max_epochs: 100
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
