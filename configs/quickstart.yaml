# ReLIC on the bundled Fashion-MNIST sample: about two minutes on two cores, with no download.
cpu_bfloat16: true
model:
  class_path: ssl_framework.ReLIC
  init_args:
    backbone: small_cnn
    backbone_args: {widths: [24, 48, 128, 512]}
    image_size: 28
    views: {crop_scale: [0.4, 1.0], jitter_strength: [0.7, 0.7, 0.0, 0.0], grayscale: 0.0, blur: 0.0}
    temperature: 0.15
    target_network: false
    hidden_dims: [256]
    dim: 128
    optimizer: muon
    optimizer_args: {iterations: 3}
    lr: 0.04
    weight_decay: 0.05
    warmup_epochs: 0.4
data:
  source: fashion-mnist-sample
  batch_size: 128
trainer:
  max_epochs: 8
  check_val_every_n_epoch: 4
  accelerator: cpu
  callbacks: [OnlineProbe, HealthMonitor, BeforeAfter, RRMGaps]
