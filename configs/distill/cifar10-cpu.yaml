# Distil DINOv2-small into small_cnn on CIFAR-10: 15 minutes, sized to the machine. It downloads the teacher.
minutes: 15
cpu_bfloat16: true
model:
  class_path: ssl_framework.Distillation
  init_args:
    teacher: hf/facebook/dinov2-small
    teacher_size: 98
    teacher_args: {crop_share: 1.0}
    backbone: small_cnn
    image_size: 32
    views: {crop_scale: null, shift: 1.0, shift_pixels: 2}
    lr: 0.005
data:
  source: cifar10
  batch_size: 64
trainer:
  accelerator: cpu
  check_val_every_n_epoch: null
  callbacks: [OnlineProbe, HealthMonitor]
