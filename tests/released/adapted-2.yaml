# pytorch_lightning==2.6.6
seed_everything: 0
name: old
minutes: null
cpu_bfloat16: false
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: ssl_framework.callbacks.OnlineProbe
    init_args:
      lr: 0.02
      weight_decay: 0.0
      num_classes: null
  - class_path: ssl_framework.callbacks.VerdictCheck
    init_args:
      max_samples: 100
      enabled: true
  - class_path: ssl_framework.callbacks.Pictures
    init_args:
      every_n_epochs: 10
      max_samples: 2000
      enabled: false
  fast_dev_run: false
  max_epochs: 3
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: 4
  limit_val_batches: 1
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs
  enable_autolog_hparams: false
  model_registry: null
model:
  class_path: ssl_framework.SimCLR
  init_args:
    temperature: 0.1
    head_layers: 2
    hidden_dim: null
    dim: 4
    backbone: small_cnn
    image_size: 28
    backbone_args:
      widths:
      - 2
      - 4
    views:
    - blur: 0
      crop_scale: null
      flip: 0
      grayscale: 0
      jitter: 0
      solarize: 0
    - blur: 0
      crop_scale: null
      flip: 0
      grayscale: 0
      jitter: 0
      solarize: 1
    optimizer: adamw
    lr: 2.0
    weight_decay: null
    optimizer_args: null
    lr_scaling: null
    warmup_epochs: 0.0
    warmup_steps: null
    milestones: null
    milestone_decay: null
    sync_batchnorm: null
    channels: null
    own_statistics: null
    init_from: null
    compile: false
    checkpoint_activations: false
    crop_share: null
    init_from_args: null
    final_lr_factor: null
    final_weight_decay: null
    layer_decay: null
    adaptation:
      adapter_rank: 1
      checks: 4
      heads_first: 0.2
      train_blocks: 1
data:
  source: fashion-mnist-sample
  labelled: null
  validation: null
  batch_size: 8
  labels: null
  num_workers: null
  root: ~/.cache/ssl-framework
  seed: null
  value_range: null
  channels: null
  max_images: null
  path_column: null
  label_column: null
  split_column: null
  image_folder: null
  decode_on_device: false
