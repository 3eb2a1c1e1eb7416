# A few hundred to a few thousand of your own photos, in class folders.
#   logitcache train   -c small-folder --model resnet50.a1_in1k --data photos --output teacher
#   logitcache save    -c small-folder --teacher teacher --data photos
#   logitcache distill -c small-folder --student resnet18.a1_in1k
# On the photos that it was tuned on, a teacher's probabilities say little more than the labels. So the student also
# matches its embeddings, which hold what it learnt in pretraining. They take up to 2 bytes per feature and view.
# Measured on 5,000 CIFAR-10 images: see "small-folder" in docs/results.md.
pretrained: true
scale: [0.6, 1.0]
aa: null
reprob: 0
mix_prob: 0
train:
  val_fraction: 0.15
  epochs: 10
  smoothing: 0
save:
  epochs: 20
  embeddings: auto
distill:
  epochs: 30
  extra_objectives: {embeddings: {weight: 15, optional: true}}
