# Like ddp, but the backbone's blocks and their optimiser state are split across the devices (FSDP2).
# It is for models that outgrow a device. Checkpoints are the same as without it.
trainer:
  strategy: {class_path: ssl_framework.Sharded}
  devices: auto
