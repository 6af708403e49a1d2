# Fine-tuning on your own labelled photos: 30 epochs. Add --data.source FOLDER.
# Add --model.init_from ENCODER, which decides the backbone and the image size.
model:
  class_path: ssl_framework.FineTune
  init_args:
    backbone: resnet18
    whole_image: true
    views: {crop_scale: [0.35, 1.0]}
    optimizer: adamw
    lr: 0.001
    head_lr_factor: 10
    warmup_epochs: 2
data:
  batch_size: 64
trainer:
  max_epochs: 30
