# BigBiGAN on CIFAR-10: small_cnn, 2 epochs, minutes on two cores.
# With the paper's loss alone (latent_weight: 0), so short a run ends below the untrained encoder.
model:
  class_path: ssl_framework.BigBiGAN
  init_args:
    backbone: small_cnn
    image_size: 32
    views: {shift: 0.0, crop_scale: [0.35, 1.0], jitter: 0.8, jitter_strength: [0.4, 0.4, 0.4, 0.1], grayscale: 0.1}
    dim: 64
    width: 8
    hidden_dim: 128
    blocks: 1
    latent_weight: 1000
    optimizer: muon
    optimizer_args: {iterations: 3, momentum: 0.5}
    lr: 0.0015
    encoder_lr_factor: 8
    discriminator_lr_factor: 5
    weight_decay: 0.0
    warmup_steps: 20
    milestones: []
data:
  source: cifar10
  batch_size: 64
trainer:
  max_epochs: 2
  check_val_every_n_epoch: 2
  accelerator: cpu
  callbacks: [OnlineProbe, HealthMonitor]
