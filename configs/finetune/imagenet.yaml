# Fine-tuning on all of ImageNet's labels: the settings of finetune/imagenet-10pct.
# Add --model.init_from ENCODER, which decides the backbone and the image size.
model:
  class_path: ssl_framework.FineTune
  init_args:
    backbone: resnet50
    lr: 0.05
data:
  source: imagenet
  batch_size: 128  # on each device; 32 devices make the paper's 4096, and the rate follows the total
trainer:
  max_epochs: 30
  devices: auto
  precision: bf16-mixed
