# SimCLRv2: ResNet-50 with selective kernels, 800 epochs, the paper's settings without its queue.
model:
  class_path: ssl_framework.SimCLR
  init_args:
    backbone: scaled_resnet50
    backbone_args: {width: 1, selective_kernels: true, mean: [0, 0, 0], std: [1, 1, 1]}
    image_size: 224
    head_layers: 3
    temperature: 0.1
    optimizer: lars
    lr: 0.1
    lr_scaling: sqrt
    weight_decay: 5.0e-5  # half the authors', as their loss is twice ours and LARS sees only the ratio
    warmup_epochs: 40
data:
  source: imagenet
  batch_size: 64  # on each device; 64 devices make the paper's 4096
trainer:
  max_epochs: 800
  devices: auto
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
