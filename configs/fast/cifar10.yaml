# CIFAR-10 against the clock on one GPU: SimCLR and Muon on a ResNet-18 that sees small views. Add -c gpu.
# Its settings are a first guess: this recipe hasn't run on a GPU.
model:
  class_path: ssl_framework.SimCLR
  init_args:
    backbone: resnet18_cifar
    image_size: 32
    views: {size: 24, crop_scale: [0.2, 1.0], jitter_strength: [0.6, 0.6, 0.6, 0.15], blur: 0.0}
    temperature: 0.2
    hidden_dim: 2048
    dim: 256
    optimizer: muon
    optimizer_args: {iterations: 4}
    lr: 0.005
    lr_scaling: none
    weight_decay: 0.1
    warmup_steps: 50
data:
  source: cifar10
  batch_size: 512
trainer:
  max_epochs: 40
  precision: bf16-mixed
  check_val_every_n_epoch: null
  callbacks: [OnlineProbe, KNNMonitor, HealthMonitor]
