# SimCLR on CIFAR-10: ResNet-18, 1,000 epochs on one GPU, the authors' settings.
model:
  class_path: ssl_framework.SimCLR
  init_args:
    backbone: resnet18_cifar
    image_size: 32
    views: {jitter_strength: [0.4, 0.4, 0.4, 0.1], blur: 0.0}
    temperature: 0.5
    optimizer: lars
    lr: 1.0
    weight_decay: 5.0e-5  # half the authors', as their loss is twice ours and LARS sees only the ratio
    warmup_epochs: 10
data:
  source: cifar10
  batch_size: 512
trainer:
  max_epochs: 1000
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
