distill:
  aa: rand-m9-mstd0.5-inc1
  aa_ops: [autocontrast, equalize, invert, rotate, posterize, solarize, solarize_add,
    color, contrast, brightness, sharpness, shear_x, shear_y, translate_x, translate_y]
  backend: eager
  batch_size: 8
  block_epochs: 4
  cache: cache
  checkpoint_seconds: 300
  class_weights: null
  clip_grad: null
  color_jitter: 0.0
  compile: false
  crop_pad: 0.0
  cutmix: 1.0
  data: null
  decode_size: 256
  decoded_mb: null
  device: auto
  drop_path: 0.0
  drop_path_ramp: false
  epochs: 3
  eval_metric: top1
  extra_objectives:
    auxiliary: {weight: 0.4}
    moco: {momentum: 0.5, queue: 8, weight: 1, width: 4}
  freeze_bn: false
  freeze_epochs: 0
  grad_accum_steps: 1
  grayscale_prob: 0.0
  hflip: 0.5
  img_size: [32, 32]
  keep_best: 3
  label_weight: 0.0
  layer_decay: null
  live: false
  log_every: 1
  lr: 0.0014142135623730952
  lr_base: null
  micro_batch: null
  mix_prob: 1.0
  mixup: 0.8
  mixup_switch_prob: 0.5
  model_ema_decay: 0.0
  model_kwargs:
    channels: [8, 8, 16, 16]
    stem_width: 8
  momentum: 0.9
  objective: kl
  objective_kwargs: {}
  opt: adamw
  opt_kwargs: {}
  output: dbb
  precision: auto
  pretrained: false
  ratio: [0.75, 1.3333333333333333]
  recalibrate_bn: 0
  reprob: 0.25
  restrict_classes: false
  scale: [0.08, 1.0]
  sched: cosine
  sched_kwargs: {}
  seed: 0
  skip_changed: false
  smoothing: 0.1
  start_method: null
  start_size: null
  strict: false
  student: resnet10t
  sync: allreduce
  sync_bn: false
  tail: shaped
  teacher: []
  teacher_kwargs: null
  teacher_mean: []
  teacher_std: []
  teacher_weight: 1.0
  temperature: 2.0
  threads: 1
  trackers: []
  transform: dbb
  transform_kwargs: {}
  unlabelled: []
  val: null
  val_every: 1
  val_fraction: 0.0
  vflip: 0.0
  views_per_decode: 2
  warmup_epochs: null
  weight_decay: 0.05
  workers: null
