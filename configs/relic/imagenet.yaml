# ReLIC with a target network: ResNet-50, 1,000 epochs, the paper's settings.
# The paper gives no alpha or temperature, so those two are ours.
model:
  class_path: ssl_framework.ReLIC
  init_args:
    backbone: resnet50
    image_size: 224
    target_network: true
    alpha: 0.5
    temperature: 0.2
    ema_decay: [0.996, 1.0]
    optimizer: lars
    lr: 0.2
    weight_decay: 1.5e-6
    warmup_epochs: 10
data:
  source: imagenet
  batch_size: 128  # on each device; 32 devices make the paper's 4096, and the rate follows the total
trainer:
  max_epochs: 1000
  devices: auto
  precision: bf16-mixed
  callbacks:
    - OnlineProbe
    - class_path: KNNMonitor
      init_args: {every_n_epochs: 10}
    - HealthMonitor
