# SimSiam on your own photos: ResNet-18 at 160 px, 100 epochs. Add --data.source FOLDER.
# On a GPU it runs in mixed precision; raise --data.batch_size there.
model:
  class_path: ssl_framework.SimSiam
  init_args:
    backbone: resnet18
    image_size: 160
    whole_image: true
    dim: 1024
    predictor_dim: 256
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
    - class_path: HealthMonitor
      init_args: {lidar_views: 4}
