# RRM audit, every 10 epochs and at the end: rrm/*, rrm.json and report.html.
trainer:
  callbacks+:
    - class_path: ssl_framework.callbacks.RRMGaps
      init_args:
        every_n_epochs: 10
        max_samples: 50000
        eta: 0.05
        trials: 20
