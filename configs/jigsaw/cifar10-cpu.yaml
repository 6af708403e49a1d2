# Jigsaw puzzles on CIFAR-10: small_cnn, 1 epoch, minutes on two cores.
cpu_bfloat16: true
model:
  class_path: ssl_framework.Jigsaw
  init_args:
    backbone: small_cnn
    image_size: 32
    # The pieces have 16 px. With 8 px the last convolution sees one cell, and the encoder ends no better than untrained.
    views: [{}, {size: 63, crop_scale: [0.8, 1.0], grayscale: 0.2}]
    permutations: 100
    dim: 32
    normalize_pieces: false
    milestones: []
    optimizer: muon
    optimizer_args: {iterations: 3}
    lr: 0.005
    lr_scaling: none
    weight_decay: 0.05
    warmup_epochs: 0.05
data:
  source: cifar10
  batch_size: 32
trainer:
  max_epochs: 1
  accelerator: cpu
  callbacks: [OnlineProbe, HealthMonitor]
