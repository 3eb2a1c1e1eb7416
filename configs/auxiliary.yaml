# A second head on an inner layer, taught by the same target and dropped on export.
#   logitcache distill -c auxiliary --student resnet18
# Measured on 1,000 CIFAR-10 images: see "Student shapes" in docs/results.md.
extra_objectives: {auxiliary: 0.4}
