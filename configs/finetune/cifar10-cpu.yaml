# Fine-tuning on a tenth of CIFAR-10's labels: 20 epochs, minutes on two cores with small_cnn.
# Add --model.init_from ENCODER, which decides the backbone and the image size.
model:
  class_path: ssl_framework.FineTune
  init_args:
    backbone: small_cnn
    views: {crop_scale: null, shift: 1.0}
    label_share: 0.1
    lr: 0.2
data:
  source: cifar10
  batch_size: 64
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
  accelerator: cpu
