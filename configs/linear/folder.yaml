# Linear evaluation on your own labelled photos: 80 epochs. Add --data.source FOLDER.
# Add --model.init_from ENCODER, which decides the backbone and the image size.
model:
  class_path: ssl_framework.LinearEval
  init_args:
    backbone: resnet18
    whole_image: true
    views: {crop_scale: [0.35, 1.0]}
data:
  batch_size: 64
trainer:
  max_epochs: 80
