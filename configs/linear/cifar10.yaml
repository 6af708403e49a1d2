# Linear evaluation on CIFAR-10: 80 epochs on one GPU.
# Add --model.init_from ENCODER, which decides the backbone and the image size.
model:
  class_path: ssl_framework.LinearEval
  init_args:
    backbone: resnet18_cifar
    views: {crop_scale: null, shift: 1.0}
data:
  source: cifar10
  batch_size: 1024
trainer:
  max_epochs: 80
  precision: bf16-mixed
