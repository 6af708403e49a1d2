# Label-free health monitor: val/rank, val/spread and a warning on collapse.
trainer:
  callbacks+:
    - class_path: ssl_framework.callbacks.HealthMonitor
      init_args:
        min_rank: 1.5
        min_spread: 0.01
