# NNCLR on CIFAR-10: small_cnn, 2 epochs, minutes on two cores.
model:
  class_path: ssl_framework.NNCLR
  init_args:
    backbone: small_cnn
    image_size: 32
    views: {crop_scale: [0.35, 1.0], jitter_strength: [0.4, 0.4, 0.4, 0.1], grayscale: 0.1, blur: 0.0, solarize: 0.0}
    temperature: 0.2
    queue_size: 4096
    hidden_dim: 512
    predictor_dim: 512
    dim: 128
    optimizer: adamw
    lr: 0.006
    weight_decay: 0.05
    warmup_epochs: 0.2
data:
  source: cifar10
  batch_size: 128
trainer:
  max_epochs: 2
  accelerator: cpu
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
