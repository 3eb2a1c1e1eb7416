# Search the student's channel widths for a budget of MACs, cut it to them, and train the result, all in one run.
#   logitcache distill -c prune --student mobilenetv2_100 --set transform_kwargs.macs=0.25
# Measured on CIFAR-10: see "Pruning and growing" in docs/results.md.
transform: prune
