# Distil DINOv2-small into a pretrained ResNet-18 at 112 px, on your own images. Add --data.source FOLDER --minutes N.
# On a GPU, raise --model.image_size, --model.teacher_size (a multiple of 14) and --data.batch_size.
cpu_bfloat16: true
model:
  class_path: ssl_framework.Distillation
  init_args:
    teacher: hf/facebook/dinov2-small
    teacher_size: 140
    backbone: hf/timm/resnet18.a1_in1k
    image_size: 112
    whole_image: true
    lr: 0.003
data:
  batch_size: 32
trainer:
  max_epochs: 30
  check_val_every_n_epoch: null
  callbacks: [OnlineProbe, HealthMonitor]
