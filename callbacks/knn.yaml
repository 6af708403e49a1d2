# kNN monitor, every epoch: val/knn_top1.
trainer:
  callbacks+:
    - class_path: ssl_framework.callbacks.KNNMonitor
      init_args:
        k: 200
        temperature: 0.1
        max_samples: 50000
        every_n_epochs: 1
