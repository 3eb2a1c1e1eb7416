# The preset as version 0.1.0 shipped it. Caches and runs that began with it go on with it.
pretrained: true
scale: [0.35, 1.0]
aa: rand-m5-mstd0.5-inc1
reprob: 0
mix_prob: 0.5
train:
  val_fraction: 0.15
  epochs: 12
  freeze_epochs: 2
  layer_decay: 0.9
save:
  epochs: 24
distill:
  epochs: 48
