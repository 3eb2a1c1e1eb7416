# A few hundred to a few thousand of your own photos, in class folders.
#   logitcache train   -c small-folder --model resnet50.a1_in1k --data photos --output teacher
#   logitcache save    -c small-folder --teacher teacher --data photos
#   logitcache distill -c small-folder --student resnet18.a1_in1k
# Result and run time: not measured.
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
