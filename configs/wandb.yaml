# Log the config, curves and pictures to Weights & Biases; offline if there is no login.
trainer:
  logger+:
    - class_path: ssl_framework.loggers.DashboardLogger
      init_args:
        project: null  # $WANDB_PROJECT, or else ssl-framework
        log_model: false  # true logs the finished run's last.ckpt as an artifact
