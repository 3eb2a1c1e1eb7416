# Grow branches beside the convolutions that matter most, while training. The export is the plain architecture.
#   logitcache distill -c dyrep --student resnet18
# Measured on CIFAR-10: see "Pruning and growing" in docs/results.md.
transform: dyrep
