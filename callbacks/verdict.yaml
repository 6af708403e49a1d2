# verdict.json: whether the run beat its start. Every fit with labels has it; use this to change or disable it.
trainer:
  callbacks+:
    - class_path: ssl_framework.callbacks.VerdictCheck
      init_args:
        max_samples: null
        enabled: true
