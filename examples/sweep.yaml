# A W&B sweep: `wandb sweep examples/sweep.yaml`, then `wandb agent ID` on each machine.
# Each parameter is a flag of `fit`. Choose on held-out images: a named dataset validates on its test set.
method: bayes
metric: {name: val/knn_top1, goal: maximize}
parameters:
  model.lr: {distribution: log_uniform_values, min: 0.001, max: 0.02}
  model.alpha: {values: [0.0, 0.5, 1.0, 2.0]}
  model.temperature: {values: [0.1, 0.2, 0.5]}
command: [ssl-framework, fit, -c, relic/folder, -c, wandb, --data.source, my_images, "${args}"]
