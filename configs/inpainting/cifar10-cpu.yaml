# Inpainting on CIFAR-10: small_cnn, 2 epochs, minutes on two cores.
cpu_bfloat16: true
model:
  class_path: ssl_framework.Inpainting
  init_args:
    backbone: small_cnn
    image_size: 32
    mask_share: 0.4
    decoder_widths: [64, 16]
    optimizer: muon
    optimizer_args: {iterations: 3}
    lr: 0.02
    lr_scaling: none
    weight_decay: 0.05
    warmup_epochs: 0.1
data:
  source: cifar10
  batch_size: 128
trainer:
  max_epochs: 2
  check_val_every_n_epoch: 2
  accelerator: cpu
  callbacks: [OnlineProbe, HealthMonitor]
