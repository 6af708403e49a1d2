# views.png, neighbours.png and embedding.png. Every run draws them; use this to change how often.
trainer:
  callbacks+:
    - class_path: ssl_framework.callbacks.Pictures
      init_args:
        every_n_epochs: 10
        max_samples: 2000
        enabled: true
