# DDP on every GPU, or on as many processes as --trainer.devices, torchrun or SLURM says.
# data.batch_size is for each of them. Batch norm spans them where the method's paper says so.
trainer:
  strategy: ddp
  devices: auto
