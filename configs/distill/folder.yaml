# Distil DINOv2-small into a fast copy of itself, on your own images. Add --data.source FOLDER --minutes N.
# The run chooses both sizes, the batch and the rates. --model.backbone names another student.
cpu_bfloat16: true
plan: true
model:
  class_path: ssl_framework.Distillation
  init_args:
    teacher: hf/facebook/dinov2-small
    backbone: hf/facebook/dinov2-small
    whole_image: true
trainer:
  max_epochs: 30
  check_val_every_n_epoch: null
  callbacks: [OnlineProbe, HealthMonitor]
