# Fine-tuning on CIFAR-10: 30 epochs on one GPU. --model.label_share 0.1 uses a tenth of the labels.
# Add --model.init_from ENCODER, which decides the backbone and the image size.
model:
  class_path: ssl_framework.FineTune
  init_args:
    backbone: resnet18_cifar
    views: {crop_scale: null, shift: 1.0}
    lr: 0.05
data:
  source: cifar10
  batch_size: 256
trainer:
  max_epochs: 30
  precision: bf16-mixed
