# Also keep checkpoints/best.ckpt: the epoch with the highest val/rank, which needs no labels.
trainer:
  callbacks+:
    - class_path: pytorch_lightning.callbacks.ModelCheckpoint
      init_args:
        monitor: val/rank
        mode: max
        filename: best
