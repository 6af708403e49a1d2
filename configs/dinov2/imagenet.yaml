# DINOv2: ViT-L/16, 200 epochs, which are the 125,000 steps of the authors' ImageNet-1k recipe.
# The two heads and Sinkhorn are from their ImageNet-22k recipe. timm ramps the drop path up, where theirs is uniform.
model:
  class_path: ssl_framework.DINOv2
  init_args:
    backbone: timm/vit_large_patch16_224
    image_size: 224
    backbone_args: {init_values: 1.0e-5, drop_path_rate: 0.3, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
    warmup_epochs: 20
    temperature_epochs: 60
    freeze_epochs: 2
data:
  source: imagenet
  batch_size: 64  # on each device; 32 devices make the paper's 2048
trainer:
  max_epochs: 200
  devices: auto
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
