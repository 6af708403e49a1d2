# The best from scratch that we found for CIFAR-10 on two cores: SimCLR and Muon on small_cnn, in eight minutes.
# Views of 24 and 16 px cost 40% of two whole images, and the encoder is still scored at 32 px.
minutes: 7.8
cpu_bfloat16: true
model:
  class_path: ssl_framework.SimCLR
  init_args:
    backbone: small_cnn
    image_size: 32
    views:
      - {size: 24, crop_scale: [0.5, 1.0], jitter_strength: [0.4, 0.4, 0.4, 0.1], grayscale: 0.1, blur: 0.0}
      - {size: 16, crop_scale: [0.2, 0.6], jitter_strength: [0.4, 0.4, 0.4, 0.1], grayscale: 0.1, blur: 0.0}
    temperature: 0.2
    hidden_dim: 512
    optimizer: muon
    optimizer_args: {iterations: 3}
    lr: 0.02
    weight_decay: 0.05
    warmup_steps: 50
data:
  source: cifar10
  batch_size: 256
trainer:
  accelerator: cpu
  check_val_every_n_epoch: null
  callbacks: [OnlineProbe, HealthMonitor]
