# SimCLR on your own photos: ResNet-18 at 160 px, 100 epochs. Add --data.source FOLDER.
# On a GPU it runs in mixed precision; raise --data.batch_size there.
model:
  class_path: ssl_framework.SimCLR
  init_args:
    backbone: resnet18
    image_size: 160
    whole_image: true
    views: {crop_scale: [0.2, 1.0], jitter_strength: [0.4, 0.4, 0.2, 0.1]}
    temperature: 0.2
    optimizer: adamw
    lr: 0.002
    weight_decay: 0.05
    warmup_epochs: 5
data:
  batch_size: 64
trainer:
  max_epochs: 100
  check_val_every_n_epoch: null
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 5}
    - HealthMonitor
