# All that keeps one GPU busy: CUDA graphs, images that live on the device, and compilation if the run is long.
# None of it has run on a GPU yet. Add it to a recipe: -c distill/folder -c gpu.
model:
  init_args:
    compile: auto
data:
  preload: true
trainer:
  callbacks+:
    - class_path: ssl_framework.callbacks.CudaGraphs
