# Fine-tuning on 1% of ImageNet's labels: SimCLR's settings, with a subset of our own drawing.
# Add --model.init_from ENCODER, which decides the backbone and the image size.
model:
  class_path: ssl_framework.FineTune
  init_args:
    backbone: resnet50
    label_share: 0.01
    lr: 0.05
data:
  source: imagenet
  batch_size: 128  # on each device; 32 devices make the paper's 4096, and the rate follows the total
trainer:
  max_epochs: 60
  devices: auto
  precision: bf16-mixed
