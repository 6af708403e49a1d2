# Distil DINOv2-small's patches into a ResNet-18, for segmentation and detection. Add --data.source FOLDER --minutes N.
# With masks as --data.labelled, the verdict is in mIoU. The teacher runs at every step.
# With another --model.backbone, add --model.backbone_args null unless it is a timm ResNet.
cpu_bfloat16: true
model:
  class_path: ssl_framework.Distillation
  init_args:
    teacher: hf/facebook/dinov2-small
    backbone: hf/timm/resnet18.a1_in1k
    backbone_args: {output_stride: 16}
    image_size: 192
    whole_image: true
    cache: false
    patch_weight: 4.0
    lr: 0.003
data:
  batch_size: 8
trainer:
  max_epochs: 30
  check_val_every_n_epoch: null
  callbacks: [OnlineProbe, HealthMonitor]
