# A few hundred to a few thousand of your own photos, in class folders.
#   logitcache train   -c small-folder --model resnet50.a1_in1k --data photos --output teacher
#   logitcache save    -c small-folder --teacher teacher --data photos
#   logitcache distill -c small-folder --student resnet18.a1_in1k
# The teacher is fine-tuned on nearly plain views, where it gets good soonest. The student then sees mixed ones.
# Measured on 5,000 CIFAR-10 images: see "small-folder" in docs/results.md.
pretrained: true
scale: [0.6, 1.0]
aa: null
reprob: 0
train:
  val_fraction: 0.15
  epochs: 10
  mix_prob: 0
  smoothing: 0
save:
  epochs: 20
  mix_prob: 1
distill:
  epochs: 30
