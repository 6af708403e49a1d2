# ReLIC on the bundled Fashion-MNIST sample: about two minutes on two cores, with no download.
model:
  class_path: ssl_framework.ReLIC
  init_args:
    backbone: small_cnn
    image_size: 28
    views: {crop_scale: [0.6, 1.0], jitter_strength: [0.4, 0.4, 0.0, 0.0], grayscale: 0.0, blur: 0.0}
    temperature: 0.15
    target_network: false
    hidden_dims: [512]
    dim: 128
    optimizer: adamw
    lr: 0.012
    weight_decay: 0.05
    warmup_epochs: 0.2
data:
  source: fashion-mnist-sample
  batch_size: 128
trainer:
  max_epochs: 8
  accelerator: cpu
  callbacks: [OnlineProbe, HealthMonitor, BeforeAfter, RRMGaps]
