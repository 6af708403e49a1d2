# Linear evaluation on CIFAR-10: 5 epochs, minutes on two cores with small_cnn.
# Add --model.init_from ENCODER, which decides the backbone and the image size.
model:
  class_path: ssl_framework.LinearEval
  init_args:
    backbone: small_cnn
    views: {crop_scale: null, shift: 1.0}
data:
  source: cifar10
  batch_size: 256
trainer:
  max_epochs: 5
  accelerator: cpu
