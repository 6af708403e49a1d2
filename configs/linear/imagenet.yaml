# Linear evaluation on ImageNet: the ReLIC appendix's 80 epochs, with its six rates in one pass.
# Add --model.init_from ENCODER, which decides the backbone and the image size.
model:
  class_path: ssl_framework.LinearEval
  init_args:
    backbone: resnet50
data:
  source: imagenet
  batch_size: 128  # on each device; 8 devices make the paper's 1024, and the rates follow the total
trainer:
  max_epochs: 80
  devices: auto
  precision: bf16-mixed
