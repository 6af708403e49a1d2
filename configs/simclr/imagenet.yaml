# SimCLR: ResNet-50, 1,000 epochs, the paper's settings.
model:
  class_path: ssl_framework.SimCLR
  init_args:
    backbone: resnet50
    image_size: 224
    backbone_args: {zero_init_residual: true, mean: [0, 0, 0], std: [1, 1, 1]}
    temperature: 0.1
    head_layers: 2
    optimizer: lars
    lr: 0.3
    weight_decay: 5.0e-7  # half the authors', as their loss is twice ours and LARS sees only the ratio
    warmup_epochs: 10
data:
  source: imagenet
  batch_size: 128  # on each device; 32 devices make the paper's 4096, and the rate follows the total
trainer:
  max_epochs: 1000
  devices: auto
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
