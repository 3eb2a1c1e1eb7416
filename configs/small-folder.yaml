# A few hundred to a few thousand of your own photos, in class folders, and a teacher fine-tuned on them.
#   logitcache train   -c small-folder --model resnet50.a1_in1k --data photos --output teacher
#   logitcache save    -c small-folder --teacher teacher --data photos
#   logitcache distill -c small-folder --student resnet18.a1_in1k
# The defaults do the same. This insists on published weights, and has a validation share that `save` keeps out of the cache.
# Measured without it: see "From scratch" in docs/results.md.
pretrained: true
save:
  embeddings: auto
train:
  val_fraction: 0.15
