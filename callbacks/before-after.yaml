# Scores of the trained encoder beside those of the untrained one.
trainer:
  callbacks+:
    - class_path: ssl_framework.callbacks.BeforeAfter
      init_args:
        max_samples: 50000
