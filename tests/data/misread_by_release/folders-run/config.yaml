train:
  aa: null
  aa_ops: [autocontrast, equalize, invert, rotate, posterize, solarize, solarize_add,
    color, contrast, brightness, sharpness, shear_x, shear_y, translate_x, translate_y]
  batch_size: 8
  block_epochs: 4
  checkpoint_seconds: 300
  class_weights: null
  clip_grad: null
  color_jitter: 0.0
  compile: false
  crop_pad: 0.125
  cutmix: 1.0
  data: folders
  decode_size: 256
  decoded_mb: null
  device: auto
  drop_path: 0.0
  drop_path_ramp: false
  epochs: 1
  eval_metric: top1
  extra_objectives: {}
  freeze_bn: false
  freeze_epochs: 0
  grad_accum_steps: 1
  grayscale_prob: 0.0
  hflip: 0.5
  img_size: [32, 32]
  keep_best: 3
  label_weight: 1.0
  layer_decay: null
  log_every: 50
  lr: 0.0014142135623730952
  lr_base: null
  mix_prob: 1.0
  mixup: 0.8
  mixup_switch_prob: 0.5
  model: resnet10t
  model_ema_decay: 0.0
  model_kwargs:
    channels: [8, 8, 16, 16]
    stem_width: 8
  momentum: 0.9
  opt: adamw
  opt_kwargs: {}
  output: folders-run
  precision: auto
  pretrained: false
  ratio: [1.0, 1.0]
  recalibrate_bn: 0
  reprob: 0.0
  restrict_classes: false
  scale: [1.0, 1.0]
  sched: cosine
  sched_kwargs: {}
  seed: 0
  smoothing: 0.1
  start_method: null
  start_size: null
  strict: false
  sync: allreduce
  sync_bn: false
  threads: 1
  trackers: []
  transform: null
  transform_kwargs: {}
  val: null
  val_every: 1
  val_fraction: 0.0
  vflip: 0.0
  views_per_decode: 1
  warmup_epochs: null
  weight_decay: 0.05
  workers: null
