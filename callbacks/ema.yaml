# EMA update of the target network. Methods add it themselves; use this to set another decay.
trainer:
  callbacks+:
    - class_path: ssl_framework.callbacks.EMAUpdate
      init_args:
        decay: null  # the method's own; or a constant, or [start, end]
