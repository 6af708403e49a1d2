# Jigsaw puzzles on CIFAR-10: small_cnn, 1 epoch, minutes on two cores.
cpu_bfloat16: true
model:
  class_path: ssl_framework.Jigsaw
  init_args:
    backbone: small_cnn
    image_size: 32
    views: [{}, {size: 33, crop_scale: [0.8, 1.0], grayscale: 0.2}]  # the puzzle: raise its size with image_size
    permutations: 100
    hidden_dims: [256, 256]  # without them the encoder ends no better than untrained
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
  batch_size: 64
trainer:
  max_epochs: 1
  accelerator: cpu
  callbacks: [OnlineProbe, HealthMonitor]
