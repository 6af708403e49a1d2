# Online linear probe: val/probe_top1 and val/probe_top5.
trainer:
  callbacks+:
    - class_path: ssl_framework.callbacks.OnlineProbe
      init_args:
        lr: 0.02
        weight_decay: 0.0
