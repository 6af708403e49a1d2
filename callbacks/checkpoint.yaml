# Write last.ckpt every 1,000 steps as well as after each epoch.
trainer:
  callbacks+:
    - class_path: ssl_framework.callbacks.LastCheckpoint
      init_args:
        every_n_steps: 1000
